"""Searches of objectives that take no time. As a program, it runs a search that never ends."""

import sys
import threading

import pytest

import freqdiff
from tests.stand_ins import without_ray

HOSTILE = '<img src=x onerror="alert(1)"> [a](http://a.example) *b* @c www.d.example\n\n# e'


def bowl(operator, seed):
    return 10 + (getattr(operator, "alpha", 0) + 0.5) ** 2 + (seed + len(str(operator))) % 7 / 1e4


def stuck(operator, seed):
    if not operator.is_white:
        threading.Event().wait()
    return 12.5


def search(objective, home, seeds=2, **options):
    settings = {"confirm.seeds": seeds}
    return freqdiff.search(
        family="power_law", objective=objective, trials=3, home=home, settings=settings, **options
    )


if __name__ == "__main__":
    without_ray(pytest.MonkeyPatch())
    search(stuck, sys.argv[1], name="endless")
