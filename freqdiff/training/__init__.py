"""The one training loop, the trial around it, and the saved model."""
