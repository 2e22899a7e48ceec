import json
import os
import shutil

import pytest
import torch
from hypothesis import settings

from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
from freqdiff.metrics.weights import find_weights
from freqdiff.system import collect_garbage_rarely, keep_freed_memory
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS, Store
from tests.shell import Shell
from tests.stand_ins import without_ray
from tests.support import TINY

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
collect_garbage_rarely()
keep_freed_memory()
os.environ.update(NO_OUTSIDE_REQUESTS)  # for the tests that use MLflow's own client


def pytest_collection_modifyitems(items):
    """The long tests go first, so that the short ones can even out the workers."""
    items.sort(key=lambda item: item.path.parent.name not in ("end_to_end", "runtime", "tracking"))


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_store(tmp_path_factory):
    os.environ["FREQDIFF_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(autouse=True)
def one_thread():
    """A job sets the thread count for its process, and sums depend on it."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def digits():
    return prepare(find_source("mnist-5k", DataSettings()))


@pytest.fixture(scope="session")
def inception_weights():
    return find_weights("inception", None)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    store = Store.of(tmp_path_factory.mktemp("empty"))
    store.connect().search_experiments()
    return store.database


@pytest.fixture
def home(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path)
    return tmp_path


@pytest.fixture
def workplace(tmp_path, monkeypatch, empty_database, inception_weights):
    """A current folder in which jobs are real, but run their trials in this process. It lists those runs."""
    (tmp_path / "freqdiff-runs").mkdir()
    shutil.copy(empty_database, tmp_path / "freqdiff-runs")
    (tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    monkeypatch.chdir(tmp_path)
    return without_ray(monkeypatch)


def new_shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("shell"))
    yield shell
    for command in shell.commands:
        command.end()


@pytest.fixture
def shell(tmp_path_factory, inception_weights):
    yield from new_shell(tmp_path_factory)


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory, inception_weights):
    yield from new_shell(tmp_path_factory)
