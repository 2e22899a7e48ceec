# No shape: only the noise schedule's scale, and offset noise. Confirmation tunes each alone as a control.
family: white
parameters:
  gain: {low: 0.5, high: 2, log: true}
  dc_gain: {low: 1, high: 8, log: true}
