"""Frequency-shaped noise: the frequency grid, the weighting families and their saved form."""
