# w = ‖f‖^alpha. Copy this file, edit it, and pass it as --space.
# A parameter is a number, {low, high}, {low, high, log: true}, {choices: [...]} or {same_as: NAME}.
family: power_law
parameters:
  alpha: {low: -1, high: 0.5}  # above 0.5, low frequencies of photographs survive to the last timestep
  dc_gain: {low: 1, high: 4, log: true}
