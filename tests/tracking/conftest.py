import pytest

import freqdiff
from freqdiff.runtime.pool import Pool
from tests.tracking.chosen_scores import TINY, give_chosen_scores


@pytest.fixture
def trained(monkeypatch, inception_weights):
    done = []

    def run(pool, task, runs, listen):
        give_chosen_scores(pool, task, (done.append(run) or run for run in runs), listen)

    monkeypatch.setattr(Pool, "run", run)
    return done


@pytest.fixture
def search(home):
    def search(family, dataset="mnist-5k", name=None, **settings):
        changes = TINY | {key.replace("__", "."): value for key, value in settings.items()}
        return freqdiff.search(dataset, family, home=home, name=name, settings=changes)

    return search
