"""From whatever holds the images to three cached arrays: sources, decoding, splits and the cache."""
