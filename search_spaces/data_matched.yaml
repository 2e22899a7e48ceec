# w = S^(k/2), for the data's spectrum S. k = 0 is white, and k = 1 gives all frequencies one SNR.
family: data_matched
parameters:
  k: {low: 0.05, high: 1}
