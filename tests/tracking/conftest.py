import pytest

import freqdiff
from tests.stand_ins import without_ray
from tests.tracking.chosen_scores import TINY, ChosenScores


@pytest.fixture
def trained(monkeypatch, inception_weights):
    return without_ray(monkeypatch, ChosenScores())


@pytest.fixture
def search(home):
    def search(family, dataset="mnist-5k", name=None, **settings):
        changes = TINY | {key.replace("__", "."): value for key, value in settings.items()}
        return freqdiff.search(dataset, family, home=home, name=name, settings=changes)

    return search
