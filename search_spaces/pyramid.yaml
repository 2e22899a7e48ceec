# discount and levels are the values of kohya's --multires_noise_discount and --multires_noise_iterations.
family: pyramid
parameters:
  discount: {low: 0.1, high: 0.8}
  levels: 6  # small images run out of levels sooner; to search it, write {choices: [2, 4, 6]}
