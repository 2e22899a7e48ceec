"""The training loop, the trials that run it or a user's objective, and saved and exported models."""
