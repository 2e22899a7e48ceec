"""Real `quick` trials of many operators, each scored in full and by every shortcut.

    python -m benchmarks.measurements --out FILE.csv --dataset mnist-5k --native

Rows are added to FILE.csv as each trial ends, so the command resumes.
"""

import argparse
import csv
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from freqdiff.data.treatment import to_pixels
from freqdiff.noise.forms import parse_operator
from freqdiff.runtime.placement import this_machine
from freqdiff.training.building import new_process
from freqdiff.training.randomness import derive_seed
from freqdiff.training.trainer import Trainer
from freqdiff.tuning.proposals import spread_point
from freqdiff.tuning.request import Request
from freqdiff.tuning.space import shipped_space

OPERATORS, SEEDS = 12, 2
FULL_STEPS, FEWER_STEPS, NATIVE_PX = 50, (20, 14, 8, 6), 299
COLUMNS = "data", "operator", "seed", "trained", "sampler_steps", "px", "precision", "fid"


class RoundedToBf16(TorchFunctionMode):
    """A GPU's bf16 products, on a CPU that has none: round what goes in and out, and sum in float32."""

    PRODUCTS = torch.conv2d, torch.conv_transpose2d, torch.addmm, torch.nn.functional.linear

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function not in self.PRODUCTS:
            return function(*arguments, **keywords or {})
        rounded = [value.bfloat16().float() if torch.is_tensor(value) else value for value in arguments]
        return function(*rounded, **keywords or {}).bfloat16().float()


@cache
def prepared(dataset, px=None):
    settings = {"run.device": "cpu"} | ({"eval.input_size": px} if px else {})
    return Request.check(dataset, {"preset": "quick", "settings": settings, "local": True}).prepare()


def operators():
    """White noise, and an even spread over the shipped power-law space."""
    space = shipped_space("power_law")
    spread = [str(space.at(spread_point(2, index, seed=0))) for index in range(OPERATORS - 1)]
    return ["power_law:alpha=0", *spread]


def measure(dataset, native, spec, number):
    torch.set_num_threads(1)
    data, seed, rows = prepared(dataset), derive_seed(spec, number), []
    settings, shipped = data.settings, data.settings.eval
    process = new_process(settings, data.protocol.fitted(parse_operator(spec)), data.protocol.spectrum())
    trainer = Trainer(np.asarray(data.dataset.train), process, settings, seed, torch.device("cpu"))

    def score(sampler_steps, sizes=(shipped.input_px,), precision="float32"):
        with RoundedToBf16() if precision == "bf16" else nullcontext():
            images = to_pixels(torch.cat(list(trainer.average.batches(shipped.samples, seed, sampler_steps))))
        for px in sizes:
            fid = round(prepared(dataset, px).scorer("validation").score(images)["fid"], 4)
            rows.append(
                [data.dataset.name, spec, number, trainer.steps_done, sampler_steps, px, precision, fid]
            )

    while trainer.steps_done < settings.train.steps:
        trainer.step()
        if trainer.steps_done == settings.train.steps // 2:
            score(shipped.steps)
    score(FULL_STEPS, [shipped.input_px, *[NATIVE_PX] * native])
    for steps in FEWER_STEPS:
        score(steps)
    score(shipped.steps, precision="bf16")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--native", action="store_true", help="also score at 299 px, which is slow")
    given = parser.parse_args()
    for px in None, *[NATIVE_PX] * given.native:
        name = (data := prepared(given.dataset, px)).dataset.name
        data.scorer("validation")  # cached once, before the workers start
    with given.out.open("a+", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(COLUMNS)
        file.seek(0)
        done = {tuple(row[:3]) for row in csv.reader(file)}
        owed = [(s, n) for n in range(SEEDS) for s in operators() if (name, s, str(n)) not in done]
        with ProcessPoolExecutor(this_machine().cores, get_context("spawn")) as pool:
            trial = partial(measure, given.dataset, given.native)
            for future in [pool.submit(trial, *job) for job in owed]:
                writer.writerows(future.result())


if __name__ == "__main__":
    main()
