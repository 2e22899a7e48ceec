"""Scores that the test chooses, in place of training."""

from freqdiff.noise.families import FAMILIES
from tests import support
from tests.stand_ins import scored

TINY = support.TINY | {"confirm": {}}  # so seeds are added until there is a decision

FID = dict.fromkeys(FAMILIES, 19) | {
    "white": 20,
    "power_law": 15,
    "exp_decay": 17,
    "band_pass": 25,
    "two_band": 10,
}


class ChosenScores:
    def trial(self, run):
        yield scored(run, FID[run.operator.family])
