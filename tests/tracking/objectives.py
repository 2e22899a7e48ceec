"""Searches of objectives that take no time. As a program, it runs a search that never ends."""

import sys
import threading
from random import Random

import pytest

import freqdiff
from tests.stand_ins import without_ray

HOSTILE = '<img src=x onerror="alert(1)"> [a](http://a.example) *b* @c www.d.example\n\n# e'


def bowl(operator, seed):
    """Every power law beats white noise by far, so the verdict does not depend on which are proposed."""
    level = 10 if operator.is_white else 5 + (operator.alpha + 0.5) ** 2
    return level + Random(seed).random() + Random(f"{seed} {operator}").random() / 1000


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
