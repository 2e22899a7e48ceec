"""Each command and Python function on small and large inputs, beside a peer where there is one.

    python -m benchmarks.entry_points

The images are generated: colour noise with a photograph's spectrum. Commands are timed to their exit, and
functions in a process that has called them once.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import torch
from diffusers import UNet2DModel

import freqdiff
from benchmarks.rivals import stock_recipe
from benchmarks.stock.trial import Judge, PowerLawNoise, sample
from benchmarks.timed import run_timed
from freqdiff.settings.presets import preset_settings
from freqdiff.system import ending_new_children
from freqdiff.terminal import console
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS
from freqdiff.tracking.ui import HOST, free_port

INPUTS = {"3,000 at 32 px": (3000, 32), "30,000 at 32 px": (30_000, 32), "3,000 at 128 px": (3000, 128)}
PIXELS_SAMPLED, IMAGES_SCORED = 128 * 32 * 32, 300
FREQDIFF = [sys.executable, "-m", "freqdiff"]
BRIEF = {"train.steps": 2, "eval.samples": 8, "eval.steps": 2, "confirm.seeds": 0, "search.trials": 2}


def row(what, ours, peer=None, unit="s"):
    beside = f"{peer:.3g} {unit} | {peer / ours:.2f}×" if peer else " | "
    print(f"| {what} | {ours:.3g} {unit} | {beside} |", flush=True)


def seconds(function):
    with redirect_stdout(None):
        return timeit.timeit(function, number=1)


def command(*arguments, settings=None):
    return run_timed(
        [*FREQDIFF, *arguments, *(f"--set={k}={v}" for k, v in (settings or {}).items())]
    ).seconds


def noise():
    operator = freqdiff.PowerLaw(-1)
    for shape in (16, 1, 32, 32), (128, 3, 32, 32), (128, 3, 128, 128):
        x = torch.empty(shape)
        both = (
            min(timeit.repeat(partial(f, x), number=3, repeat=7)) / 3e-3
            for f in (operator.noise_like, torch.randn_like)
        )
        row(f"`noise_like`, {'×'.join(map(str, shape))}; peer `randn_like`", *both, unit="ms")


def write_images(path, count, size):
    draws = (freqdiff.PowerLaw(-1).noise_like(torch.empty(100, 3, size, size)) for _ in range(count // 100))
    np.save(path, torch.cat([(128 + 40 * x).clamp(0, 255).byte().movedim(1, -1) for x in draws]).numpy())
    return path


def on_images(name, count, size, folder):
    data = write_images(folder / "data.npy", count, size)
    others = write_images(folder / "others.npy", IMAGES_SCORED, size)
    whole, model, drawn = (
        {"data.limit": count, "data.size": size},
        folder / "model",
        PIXELS_SAMPLED // size**2,
    )
    place = "--dataset", data, "--home", folder / "home"
    for cache in "cold", "warm":
        row(f"`inspect`, {name}, {cache}", command("inspect", *place, settings=whole))
    row(
        f"`inspect()`, {name}", min(seconds(lambda: freqdiff.inspect(data, settings=whole)) for _ in range(2))
    )
    training = "train", *place, "--operator", "power_law:alpha=-0.3", "--out", model
    row(f"`train` for 2 steps, {name}", command(*training, settings=whole | BRIEF))
    row(
        f"`evaluate` {IMAGES_SCORED} images, {name}",
        command("evaluate", others, "--dataset", data, settings=whole),
    )
    quick = preset_settings("quick")
    recipe, real = stock_recipe(quick, 3), freqdiff.load_images(data)[: quick.eval.references]
    score = partial(freqdiff.evaluate, others, data, settings=whole)
    judge = Judge(recipe, real)  # with the real images' statistics, as our cache has them
    peer = seconds(lambda: judge.score(freqdiff.load_images(others)))
    row(f"`evaluate()`, {name}; peer torchmetrics", min(seconds(score) for _ in range(2)), peer)
    steps = {"eval.steps": quick.eval.steps}
    row(
        f"`sample` {drawn}, {name}",
        command("sample", model, "-n", drawn, "--out", folder / "png", settings=steps),
    )
    unet, shaped = UNet2DModel.from_config(recipe.unet).eval(), PowerLawNoise(-0.3, 1, size, "cpu")
    peer = seconds(lambda: sample(replace(recipe, samples=drawn), unet, shaped, (3, size, size)))
    freqdiff.sample(model, 1)
    row(
        f"`sample()` {drawn}, {name}; peer DDIM 50",
        seconds(lambda: freqdiff.sample(model, drawn, settings=steps)),
        peer,
    )
    command("search", *place, "--family", "power_law", settings=whole | BRIEF)
    row(
        f"`search` again, finished, {name}",
        command("search", *place, "--family", "power_law", settings=whole | BRIEF),
    )


def until_it_serves(*arguments):
    port, start = free_port(0), time.perf_counter()
    with ending_new_children():
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = psutil.Popen(
            [*map(str, arguments), "--port", str(port)], env=os.environ | NO_OUTSIDE_REQUESTS, **quiet
        )
        while server.poll() is None:
            with suppress(OSError):
                urlopen(f"http://{HOST}:{port}/health").close()
                return time.perf_counter() - start
            time.sleep(0.05)
    sys.exit(f"{arguments} did not serve")


def main():
    console.quiet = True
    print("| Entry point | Ours | Peer | Peer over ours |\n|---|---|---|---|")
    noise()
    row("`--help`", command("--help"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FREQDIFF_CACHE"] = f"{scratch}/cache"
        for name, (count, size) in INPUTS.items():
            (folder := Path(scratch, f"{count}x{size}")).mkdir()
            on_images(name, count, size, folder)
        home = folder / "home"
        stock = sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", f"sqlite:///{home}/mlflow.db"
        row(
            "`ui`, until it answers; peer `mlflow ui`",
            until_it_serves(*FREQDIFF, "ui", "--home", home),
            until_it_serves(*stock),
        )


if __name__ == "__main__":
    main()
