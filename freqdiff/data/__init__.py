"""From whatever holds the images to three cached uint8 arrays: sources, decoding, splits and the cache."""
