# gamma_l of noise below an edge, and 1 - gamma_l above it. gamma_l = 0.5 is white.
family: two_band
parameters:
  gamma_l: {low: 0.2, high: 0.9}  # below 0.2, low frequencies of photographs survive to the last timestep
  b_l: {low: 0.25, high: 0.7}
  a_h: {same_as: b_l}
