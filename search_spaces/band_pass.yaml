# w = 1 for radii in [a, b), where 0 is DC and 1 is the corner of the spectrum.
family: band_pass
parameters:
  a: {low: 0, high: 0.3}
  b: {low: 0.4, high: 1}
  floor: 0.3  # less would leave the frequencies below a visible at the last timestep; with a: 0, use 0.05
