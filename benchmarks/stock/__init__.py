"""The rival: the same search, assembled from stock parts. It imports nothing of ours."""
