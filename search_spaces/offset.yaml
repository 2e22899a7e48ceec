# White noise plus one draw for each channel, times strength, which is the value of --noise_offset.
family: offset
parameters:
  strength: {low: 0.01, high: 0.3, log: true}
