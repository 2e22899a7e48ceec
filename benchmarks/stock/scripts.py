"""What a user of the stock parts would run to sample a saved network, or to score images.

python -m benchmarks.stock.scripts RECIPE.json sample UNET SIDE OUT
python -m benchmarks.stock.scripts RECIPE.json evaluate REAL.npy IMAGES.npy

Each imports only the libraries that it needs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.stock.recipe import Recipe


def sample(recipe, folder, side, out):
    from diffusers import UNet2DModel
    from PIL import Image

    from benchmarks.stock import trial

    unet = UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False).to(memory_format=torch.channels_last)
    noise, shape = trial.PowerLawNoise(-0.3, 1, int(side), "cpu"), (3, int(side), int(side))
    Path(out).mkdir()
    for number, image in enumerate(trial.sample(recipe, unet, noise, shape)):
        Image.fromarray(image.movedim(0, -1).numpy()).save(f"{out}/{number}.png")


def evaluate(recipe, real, images):
    from benchmarks.stock.judge import Judge

    real, images = (torch.tensor(np.load(path)).movedim(-1, 1) for path in (real, images))
    print(Judge(recipe, real).score(images))


if __name__ == "__main__":
    _, recipe, script, *arguments = sys.argv
    {"sample": sample, "evaluate": evaluate}[script](
        Recipe(**json.loads(Path(recipe).read_text())), *arguments
    )
