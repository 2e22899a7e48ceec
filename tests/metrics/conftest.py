import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from freqdiff.metrics.weights import find_weights

CIFAR = Path(__file__).parents[3] / "shared/data/cifar10-5k/test-00000-of-00001.parquet"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FREQDIFF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def inception_weights():
    return find_weights("inception", None)


@pytest.fixture(scope="session")
def dinov2_weights():
    return find_weights("dinov2", None)


@pytest.fixture(scope="session")
def photos():
    """200 images of CIFAR-10, read-only like a prepared data set."""
    if not CIFAR.exists():
        pytest.skip(f"no CIFAR-10 sample at {CIFAR}")
    files = pq.read_table(CIFAR)["img"][:200].to_pylist()
    images = np.stack([np.array(Image.open(io.BytesIO(file["bytes"]))).transpose(2, 0, 1) for file in files])
    images.flags.writeable = False
    return images


@pytest.fixture(scope="session")
def random_images():
    return lambda *shape, seed=0: np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)
