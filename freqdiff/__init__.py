"""Find the best frequency-shaped forward noise for a diffusion model."""
