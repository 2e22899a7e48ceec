# Noise added above sigma = switch has the slope alpha_high, and noise added below it alpha_low.
family: time_varying
parameters:
  alpha_high: {low: -0.3, high: 0.5}  # further below alpha_low, few sampler steps overshoot the low frequencies
  alpha_low: {low: -1, high: 0}
  switch: {low: 0.2, high: 3, log: true}  # sigma is 0.2 at timestep 57, 1 at 258, and 3 at 474
