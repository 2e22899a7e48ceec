"""Find the best frequency-shaped forward noise for a diffusion model, and check that it beats white noise."""

from importlib import import_module
from typing import Any

from freqdiff.api import (
    compare,
    evaluate,
    export_pipeline,
    inspect,
    load_images,
    load_operator,
    reproduce,
    sample,
    save_operator,
    search,
    train,
)
from freqdiff.errors import FreqdiffError, InputError

# These need torch, which `freqdiff --help` should not wait for.
_LAZY = {
    "Operator": "freqdiff.noise.operator",
    "Judge": "freqdiff.tuning.evaluation",
    "ShapedNoisePipeline": "freqdiff.training.pipeline",
    "sample_unet": "freqdiff.diffusion.own_unet",
    **dict.fromkeys(
        ["White", "PowerLaw", "ExpDecay", "BandPass", "TwoBand", "DataMatched", "Radial", "TimeVarying"],
        "freqdiff.noise.families",
    ),
}
__all__ = [
    "FreqdiffError",
    "InputError",
    "compare",
    "evaluate",
    "export_pipeline",
    "inspect",
    "load_images",
    "load_operator",
    "reproduce",
    "sample",
    "save_operator",
    "search",
    "train",
    *_LAZY,
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'freqdiff' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
