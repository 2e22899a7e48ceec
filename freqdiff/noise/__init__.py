"""Frequency-shaped noise: the frequency grid, the schedule, the weighting families and their saved form."""
