"""Preparation against torchvision's ImageFolder, and its time and memory at ten times the size.

python benchmarks/prepare.py --folder DIR
python benchmarks/prepare.py --folder DIR --against OTHER_CHECKOUT

Every run is a new process. Its imports are not timed, but listing the files is.
"""

import argparse
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

CHECKOUT = Path(__file__).resolve().parents[1]
PHOTO_SIZE = (1732, 1155)  # 2.0 megapixels, and not a multiple of JPEG's 8 px blocks
DISTINCT_PHOTOS = 300
SMALL_SIDE = 32
ROWS_IN_A_GROUP = 100  # as in the hub's image data sets


class Workload(NamedTuple):
    images: int
    side: int
    quality: int | None = None
    """The JPEG quality of large photographs. None stands for small PNGs."""


WORKLOADS = {
    "png": Workload(20_000, SMALL_SIDE),
    "parquet": Workload(20_000, SMALL_SIDE),
    "jpeg-75": Workload(1000, 64, 75),
    "jpeg-90": Workload(1000, 64, 90),
}


@contextmanager
def made_whole(path: Path):
    """Yield a scratch path that becomes `path` at the end, so that an interrupted run leaves no input."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield Path(scratch, path.name)
        Path(scratch, path.name).rename(path)


def photographs() -> list[np.ndarray]:
    from sklearn.datasets import load_sample_images

    return load_sample_images().images


def large_jpegs(quality: int):
    """Yield distinct JPEGs with a photograph's detail: mosaics of real ones, at their native resolution."""
    originals, (width, height), random = photographs(), PHOTO_SIZE, np.random.default_rng(0)
    for number in range(DISTINCT_PHOTOS):
        original = originals[number % len(originals)]
        top, left = random.integers(original.shape[:2])
        mirrored = np.pad(original, ((0, top + height), (0, left + width), (0, 0)), mode="symmetric")
        yield encoded(mirrored[top : top + height, left : left + width], "JPEG", quality=quality)


def small_pngs(count: int):
    """Yield distinct crops of photographs at half their size, which compress about as well as CIFAR-10."""
    halves = [np.asarray(Image.fromarray(original).reduce(2)) for original in photographs()]
    views = [half[::rows, ::columns] for half in halves for rows in (1, -1) for columns in (1, -1)]
    places = (len(views), *(side - SMALL_SIDE for side in views[0].shape[:2]))
    for place in np.random.default_rng(0).permutation(np.prod(places))[:count]:
        view, top, left = np.unravel_index(place, places)
        yield encoded(views[view][top : top + SMALL_SIDE, left : left + SMALL_SIDE], "PNG")


def encoded(pixels: np.ndarray, kind: str, **options) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def image_folder(folder: Path, workload: Workload, count: int) -> Path:
    """Return `count` files in class folders. Photographs repeat as hard links, and each is decoded anew."""
    suffix = "jpg" if workload.quality else "png"
    if not (tree := folder / f"{suffix}{workload.quality or ''}-{count}").exists():
        contents = large_jpegs(workload.quality) if workload.quality else small_pngs(count)
        with made_whole(tree) as scratch:
            paths = [scratch / f"{number // 1000:03}/{number:06}.{suffix}" for number in range(count)]
            for number, path in enumerate(paths):
                path.parent.mkdir(parents=True, exist_ok=True)
                if content := next(contents, None):
                    path.write_bytes(content)
                else:
                    path.hardlink_to(paths[number % DISTINCT_PHOTOS])
    return tree


def parquet_of(tree: Path) -> Path:
    if not (path := tree.with_suffix(".parquet")).exists():
        import pyarrow as pa
        import pyarrow.parquet as pq

        cells = [{"bytes": file.read_bytes(), "path": file.name} for file in sorted(tree.glob("*/*"))]
        with made_whole(path) as scratch:
            pq.write_table(pa.table({"image": cells}), scratch, row_group_size=ROWS_IN_A_GROUP)
    return path


def rival(tree: str, side: int):
    """Return a function that runs ImageFolder with a worker on each core, and no step that it can skip."""
    import torch
    from torchvision import datasets, transforms

    resizing = [] if side == SMALL_SIDE else [transforms.Resize(side), transforms.CenterCrop(side)]
    steps = transforms.Compose([*resizing, transforms.PILToTensor()])

    def run() -> np.ndarray:
        loader = torch.utils.data.DataLoader(
            datasets.ImageFolder(tree, steps), batch_size=25 if resizing else 250, num_workers=os.cpu_count()
        )
        return torch.cat([images for images, _ in loader]).numpy()

    return run


def ours(path: str, side: int):
    from freqdiff.data.dataset import prepare
    from freqdiff.data.settings import DataSettings
    from freqdiff.data.sources.resolve import find_source
    from freqdiff.system import usable_cores

    usable_cores()  # This imports joblib.
    if path.endswith(".parquet"):
        import pyarrow.parquet  # noqa: F401
    return lambda: prepare(find_source(path, DataSettings(size=side)))


def timed(run):
    """Return a function's result, and its seconds by the clock and of CPU, child processes included."""
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    result = run()
    return result, {"seconds": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - cpu}


def measure(who: str, path: str, side: int) -> dict:
    if who == "ImageFolder":
        return timed(rival(path, side))[1]
    if who == "agreement":
        from freqdiff.data.dataset import load_images

        errors = np.square(load_images(path, side) - rival(path, side)().astype(np.float32)).mean((1, 2, 3))
        return {"mean": float(errors.mean()), "worst": float(errors.max())}
    dataset, first = timed(run := ours(path, side))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    output = dataset.train.nbytes + dataset.validation.nbytes + dataset.test.nbytes
    again = timed(run)[1]["seconds"]
    return first | {"peak": peak, "output": output, "again": again, "fingerprint": dataset.fingerprint[:12]}


def in_a_new_process(who: str, checkout: Path, path: Path, side: int) -> dict:
    cache = tempfile.mkdtemp(dir=path.parent)
    # A process inherits the peak memory of the one that started it, so a small shell starts this one.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, __file__, "--measure", who, path, str(side)]
    try:
        environment = os.environ | {"FREQDIFF_CACHE": cache, "PYTHONPATH": str(checkout)}
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    finally:
        shutil.rmtree(cache)


def inputs(folder: Path, name: str, count: int) -> tuple[Path, Path]:
    """Return what ImageFolder reads and what freqdiff reads, which are the same images."""
    tree = image_folder(folder, WORKLOADS[name], count)
    return tree, parquet_of(tree) if name == "parquet" else tree


def speed(folder: Path, name: str, checkouts: dict[str, Path], repeats: int) -> None:
    count, side, _ = WORKLOADS[name]
    tree, path = inputs(folder, name, count)
    runs = defaultdict(list)
    for _ in range(repeats):
        runs["ImageFolder"].append(in_a_new_process("ImageFolder", CHECKOUT, tree, side))
        for who, checkout in checkouts.items():
            runs[who].append(in_a_new_process(who, checkout, path, side))
    # The best run of each: ImageFolder's time varies by half, and its slow runs would flatter us.
    best = {who: {key: min(run[key] for run in runs[who]) for key in ("seconds", "cpu")} for who in runs}
    print(f"{name}, {count:,} images")
    for who, own in best.items():
        clock, cpu = (best["ImageFolder"][key] / own[key] for key in own)
        print(
            f"  {who:<12}{count / own['seconds']:7,.0f} images/s ({clock:.2f}x)"
            f"{1e6 * own['cpu'] / count:8,.0f} µs of CPU each ({cpu:.2f}x)",
            runs[who][0].get("fingerprint", ""),
        )
    if name != "parquet":
        errors = in_a_new_process("agreement", CHECKOUT, tree, side).values()
        mean, worst = (f"{10 * np.log10(255**2 / error):.1f} dB" if error else "exact" for error in errors)
        print(f"  PSNR against ImageFolder: {mean}, and {worst} for the worst image")


def scale(folder: Path, name: str, checkouts: dict[str, Path]) -> None:
    usual, side, _ = WORKLOADS[name]
    for count in (usual, 10 * usual):
        path = inputs(folder, name, count)[1]
        for who, checkout in checkouts.items():
            run = in_a_new_process(who, checkout, path, side)
            print(
                f"{name}, {count:,} images, {who}: {run['seconds']:.1f} s ({run['cpu']:.1f} s of CPU), "
                f"peak {run['peak'] / 1e6:.0f} MB for an array of {run['output'] / 1e6:.0f} MB, "
                f"{run['again']:.2f} s from the cache"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, help="keeps 2 GB of inputs between runs")
    parser.add_argument("--against", type=Path, help="also measure the freqdiff of this checkout")
    parser.add_argument("--only", choices=["speed", "scale"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        who, path, side = options.measure
        print(json.dumps(measure(who, path, int(side))))
        return
    if not options.folder:
        parser.error("give --folder")
    checkouts = {"freqdiff": CHECKOUT} | ({"other": options.against.resolve()} if options.against else {})
    for name in options.workloads:
        if options.only != "scale":
            speed(options.folder, name, checkouts, options.repeats)
        if options.only != "speed":
            scale(options.folder, name, checkouts)


if __name__ == "__main__":
    main()
