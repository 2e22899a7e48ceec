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
from freqdiff.files import FAMILY_NAMES

# These names import torch, so they load on first use and `freqdiff --help` stays fast.
_LAZY = {
    "Operator": "freqdiff.noise.operator",
    "Judge": "freqdiff.commands.evaluate",
    "ShapedNoisePipeline": "freqdiff.training.pipeline",
    "sample_unet": "freqdiff.diffusion.diffusers_compat",
    "with_noise": "freqdiff.diffusion.shaping",
    # Each built-in family has a space file, whose name is that of its class in snake case.
    **{name.title().replace("_", ""): "freqdiff.noise.families" for name in FAMILY_NAMES},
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
    if name == "__version__":
        return import_module("importlib.metadata").version("freqdiff")
    if name not in _LAZY:
        raise AttributeError(f"module 'freqdiff' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
