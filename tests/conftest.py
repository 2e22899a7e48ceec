import os

import pytest
import torch
from hypothesis import settings

from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources import find_source
from freqdiff.metrics.weights import find_weights
from freqdiff.processes import collect_garbage_rarely
from tests.shell import Shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
collect_garbage_rarely()


def pytest_collection_modifyitems(items):
    """The long tests go first, so that the short ones can even out the workers."""
    items.sort(key=lambda item: item.path.parent.name not in ("end_to_end", "runtime", "tracking"))


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_store(tmp_path_factory):
    os.environ["FREQDIFF_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def digits():
    return prepare(find_source("mnist-5k", DataSettings()))


@pytest.fixture(scope="session")
def inception_weights():
    return find_weights("inception", None)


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
