import pytest

from freqdiff.training.protocol import Protocol
from tests.support import tiny_settings


@pytest.fixture(scope="session")
def protocol(digits):
    return Protocol(digits, tiny_settings(), "cpu")
