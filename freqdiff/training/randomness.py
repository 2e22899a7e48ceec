"""Randomness as a function of (seed, purpose, step), so that a checkpoint needs no generator state."""

from freqdiff.files import digest


def derive_seed(*parts: object) -> int:
    # torch's CPU generator reads only the low 32 bits; all of these are well mixed.
    return int(digest(*parts)[:13], 16)
