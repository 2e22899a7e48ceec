# w = exp(-beta ‖f‖²), with f in cycles a pixel.
family: exp_decay
parameters:
  beta: {low: 0.5, high: 30, log: true}
  dc_gain: {low: 1, high: 4, log: true}
  floor: 0.05  # keeps some noise on the highest frequencies, or they are never learned
