"""Images from any source as three cached splits, with their spectrum and frequency-band transforms."""
