"""The diffusion model: its process, U-Net, training recipes, samplers and use of diffusers' parts."""
