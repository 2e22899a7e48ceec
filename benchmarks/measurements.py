"""Real `quick` trials of many operators, each scored in full and by every shortcut.

    python -m benchmarks.measurements --out FILE.csv --folder DIR --dataset mnist-5k [--way 500,14,150 ...]

DIR keeps the networks, and rows that FILE.csv has are not measured again, so the command resumes.
"""

import argparse
import csv
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from freqdiff.data.treatment import to_pixels
from freqdiff.files import atomically, digest
from freqdiff.noise.forms import parse_operator
from freqdiff.runtime.placement import this_machine
from freqdiff.training.building import new_process
from freqdiff.training.randomness import derive_seed
from freqdiff.training.trainer import Trainer
from freqdiff.tuning.proposals import spread_point
from freqdiff.tuning.request import Request
from freqdiff.tuning.space import shipped_space

OPERATORS, SEEDS = 12, 2


class Way(NamedTuple):
    """One way to measure a trial."""

    trained: int = 500
    sampler_steps: int = 50
    px: int = 299
    samples: int = 300
    references: int = 1000
    precision: str = "float32"

    @classmethod
    def of(cls, texts):
        return cls(*(int(text) if text.isdecimal() else text for text in texts))


WAYS = [
    Way(),
    Way(500, 14, 299, samples=100, references=300),
    *(Way(500, 14, px) for px in (150, 107)),
    *(Way(500, steps, 75) for steps in (50, 20, 14, 8, 6)),
    Way(500, 14, 75, precision="bf16"),
    Way(250, 14, 75),
]


class RoundedToBf16(TorchFunctionMode):
    """A GPU's bf16 products, on a CPU that has none: round what goes in and out, and sum in float32."""

    PRODUCTS = torch.conv2d, torch.conv_transpose2d, torch.addmm, torch.nn.functional.linear

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function not in self.PRODUCTS:
            return function(*arguments, **keywords or {})
        rounded = [value.bfloat16().float() if torch.is_tensor(value) else value for value in arguments]
        return function(*rounded, **keywords or {}).bfloat16().float()


@cache
def prepared(dataset, px=None, references=1000):
    settings = {"run.device": "cpu", "eval.input_size": px, "eval.references": references}
    return Request.check(dataset, {"preset": "quick", "settings": settings, "local": True}).prepare()


def operators():
    """White noise, and an even spread over the shipped power-law space."""
    space = shipped_space("power_law")
    spread = [str(space.at(spread_point(2, index, seed=0))) for index in range(OPERATORS - 1)]
    return ["power_law:alpha=0", *spread]


def trained(data, spec, seed, steps, folder):
    """The averaged model after `steps`, which is halfway or the end."""
    settings, path = data.settings, folder / digest(data.dataset.name, spec, seed)[:12]
    process = new_process(settings, data.protocol.fitted(parse_operator(spec)), data.protocol.spectrum())
    trainer = Trainer(np.asarray(data.dataset.train), process, settings, seed, torch.device("cpu"))
    while not (path / str(steps)).exists() or 0 < trainer.steps_done < settings.train.steps:
        trainer.step()
        if trainer.steps_done in (settings.train.steps // 2, settings.train.steps):
            with atomically(path / str(trainer.steps_done)) as scratch:
                scratch.write_bytes(trainer.average.weights())
    trainer.average.network.load_state_dict(load_file(path / str(steps)))
    return trainer.average


def measure(given, spec, number, ways):
    torch.set_num_threads(1)
    data, seed = prepared(given.dataset), derive_seed(spec, number)

    @cache
    def images(steps, sampler_steps, count, precision):
        model = trained(data, spec, seed, steps, given.folder)
        with RoundedToBf16() if precision == "bf16" else nullcontext():
            return to_pixels(torch.cat(list(model.batches(count, seed, sampler_steps))))

    def fid(way):
        drawn = images(way.trained, way.sampler_steps, way.samples, way.precision)
        return prepared(given.dataset, way.px, way.references).scorer("validation").score(drawn)["fid"]

    return [[data.dataset.name, spec, number, *way, round(fid(way), 4)] for way in ways]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--way", action="append", type=lambda text: Way.of(text.split(",")), help=str(Way()))
    given = parser.parse_args()
    ways, name = given.way or WAYS, prepared(given.dataset).dataset.name
    for way in ways:  # cached once, before the workers start
        prepared(given.dataset, way.px, way.references).scorer("validation")
    with (
        given.out.open("a+", newline="", buffering=1) as file,
        ProcessPoolExecutor(this_machine().cores, get_context("spawn")) as pool,
    ):
        writer, jobs = csv.writer(file, lineterminator="\n"), []
        if not file.tell():
            writer.writerow(["data", "operator", "seed", *Way._fields, "fid"])
        file.seek(0)
        done = {(*row[:3], Way.of(row[3:-1])) for row in csv.reader(file)}
        for number, spec in product(range(SEEDS), operators()):
            owed = [way for way in ways if (name, spec, str(number), way) not in done]
            jobs.append(pool.submit(measure, given, spec, number, owed))
        for job in jobs:
            writer.writerows(job.result())


if __name__ == "__main__":
    main()
