"""The diffusion maths: schedule, denoiser, training recipe and samplers."""
