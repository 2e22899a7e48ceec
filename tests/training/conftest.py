import pytest

from freqdiff.settings.presets import PRESETS
from tests.support import tiny_settings


@pytest.fixture
def tiny_quick(workplace, monkeypatch):
    """A workplace in which the `quick` preset is tiny, so that the manual's code runs as it is written."""
    tiny = tiny_settings(network__unshuffle=1, search__trials=2, confirm__seeds=0)
    monkeypatch.setitem(PRESETS, "quick", tiny.model_dump())
