"""Each command on small and large inputs, timed to its exit beside a peer.

    python -m benchmarks.entry_points [--earlier CHECKOUT]

The peer is a script of stock parts. Where there is none, it is the same command in CHECKOUT. The images are
generated: colour noise with a photograph's spectrum.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import chdir, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import torch

import freqdiff
from benchmarks.rivals import stock_recipe
from benchmarks.stock.trial import new_unet
from benchmarks.timed import run_timed
from freqdiff.settings.presets import preset_settings
from freqdiff.system import ending_new_children
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS
from freqdiff.tracking.ui import HOST, free_port

INPUTS = {"3,000 at 32 px": (3000, 32), "6,000 at 96 px": (6000, 96)}
PIXELS_SAMPLED = 144 * 32 * 32
FREQDIFF = [sys.executable, "-m", "freqdiff"]
QUICK = preset_settings("quick")
BRIEF = "train.steps=2", "eval.samples=8", "eval.references=8", "confirm.seeds=0", "search.trials=2"


def row(what, ours, peer=None, unit="s"):
    beside = f"{peer:.3g} {unit} | {peer / ours:.2f}×" if peer else " | "
    print(f"| {what} | {ours:.3g} {unit} | {beside} |", flush=True)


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


def commands_of(checkout, folder, size):
    """Return a function that times a command of this checkout, with a cache and a home of its own."""

    def seconds(command, *arguments, settings=()):
        flags = ["--home", folder / "home"] if command in ("search", "train") else []
        flags += [f"--set=data.size={size}"] if "--dataset" in arguments else []
        flags += [f"--set={assignment}" for assignment in settings]
        variables = {"PYTHONPATH": str(checkout), "FREQDIFF_CACHE": str(folder / "cache")}
        with chdir(folder.parent):  # Ray's workers would import the package of the current folder.
            return run_timed([*FREQDIFF, command, *arguments, *flags], variables).seconds

    return seconds


def stock_script(recipe, folder, *arguments):
    (path := folder / "recipe.json").write_text(json.dumps(asdict(recipe)))
    return run_timed([sys.executable, "-m", "benchmarks.stock.scripts", path, *arguments]).seconds


def on_images(name, count, size, folder, earlier):
    data = "--dataset", write_images(folder / "data.npy", count, size)
    checkouts = filter(None, [Path(freqdiff.__file__).parents[1], earlier])
    ours, *_ = releases = [commands_of(path, folder / str(n), size) for n, path in enumerate(checkouts)]
    for cache in "cold", "warm":
        row(f"`inspect`, {name}, {cache} cache", *(release("inspect", *data) for release in releases))
    searches = [
        partial(release, "search", *data, "--family=power_law", settings=BRIEF) for release in releases
    ]
    row(f"`search` of 2 trials of 2 steps, {name}", *(search() for search in searches))
    row(f"`search` again, finished, {name}", *(search() for search in searches))

    drawn, steps = PIXELS_SAMPLED // size**2, QUICK.eval.confirmation_steps
    recipe = stock_recipe(QUICK, 3, size=(size, size), samples=drawn, sampler_steps=steps)
    new_unet(recipe).save_pretrained(folder / "unet")
    ours("train", *data, "--operator=power_law:alpha=-0.3", "--out", folder / "model", settings=BRIEF)
    row(
        f"`sample` {drawn}, {name}",
        ours("sample", folder / "model", "-n", drawn, "--out", folder / "ours"),
        stock_script(recipe, folder, "sample", folder / "unet", size, folder / "theirs"),
    )

    real = write_images(folder / "real.npy", QUICK.eval.references, size)
    others = write_images(folder / "others.npy", QUICK.eval.samples, size)
    peer = stock_script(stock_recipe(QUICK, 3), folder, "evaluate", real, others)
    for cache in "cold", "warm":
        row(f"`evaluate` {QUICK.eval.samples}, {name}, {cache} cache", ours("evaluate", others, *data), peer)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT")
    earlier = parser.parse_args().earlier
    print("| Entry point | Ours | Peer | Peer over ours |\n|---|---|---|---|")
    noise()
    row("`--help`", run_timed([*FREQDIFF, "--help"]).seconds)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (count, size) in INPUTS.items():
            (folder := Path(scratch, f"{count}x{size}")).mkdir()
            on_images(name, count, size, folder, earlier and earlier.absolute())
        home = folder / "0" / "home"
        stock = sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", f"sqlite:///{home}/mlflow.db"
        row(
            "`ui`, until it answers; peer `mlflow ui`",
            until_it_serves(*FREQDIFF, "ui", "--home", home),
            until_it_serves(*stock),
        )


if __name__ == "__main__":
    main()
