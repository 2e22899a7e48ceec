# A smooth curve through amplitudes at radii 0, 1/8, 1/4, 1/2 and 1. Only their ratios count, so w3 stays 1.
family: radial
parameters:
  w0: {low: 0.7, high: 10, log: true}
  w1: {low: 0.7, high: 5, log: true}
  w2: {low: 0.7, high: 2.5, log: true}
  w4: {low: 0.3, high: 1.5, log: true}
