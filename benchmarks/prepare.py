"""Preparation against torchvision's ImageFolder, and its memory and second start on large folders.

python benchmarks/prepare.py speed --folder DIR
python benchmarks/prepare.py scale --folder DIR --images 80000
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from freqdiff.data.dataset import Dataset, load_images, prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source

SIDE = 64
PHOTO_SIZE = (1732, 1155)  # 2.0 megapixels, and not a multiple of JPEG's 8 px blocks
DISTINCT_PHOTOS = 300

PREPARE = f"""
import sys
from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
prepare(find_source(sys.argv[1], DataSettings(size={SIDE})))
"""


def make_photos(folder: Path, photograph: Path | None, quality: int) -> list[Path]:
    """Distinct JPEGs with a photograph's detail: mosaics of real ones, at their native resolution."""
    paths = [folder / f"{number:03}.jpg" for number in range(DISTINCT_PHOTOS)]
    if paths[-1].exists():
        return paths
    from sklearn.datasets import load_sample_images

    folder.mkdir(parents=True, exist_ok=True)
    originals = (
        [np.asarray(Image.open(photograph).convert("RGB"))] if photograph else load_sample_images().images
    )
    width, height = PHOTO_SIZE
    random = np.random.default_rng(0)
    for number, path in enumerate(paths):
        original = originals[number % len(originals)]
        top, left = random.integers(original.shape[:2])
        mirrored = np.pad(original, ((0, top + height), (0, left + width), (0, 0)), mode="symmetric")
        Image.fromarray(mirrored[top : top + height, left : left + width]).save(path, quality=quality)
    return paths


def link_tree(folder: Path, photos: list[Path], count: int) -> Path:
    """`count` files in class folders. Hard links, so that 80,000 fit on a disk; each is decoded anew."""
    for number in range(count):
        path = folder / f"{number // 1000:03}" / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(photos[number % len(photos)])
    return folder


def with_image_folder(tree: Path, workers: int) -> np.ndarray:
    import torch
    from torchvision import datasets, transforms

    steps = transforms.Compose(
        [transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.PILToTensor()]
    )
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(tree, steps), batch_size=25, num_workers=workers
    )
    return torch.cat([images for images, _ in loader]).numpy()


def with_freqdiff(tree: Path, cache: Path) -> Dataset:
    shutil.rmtree(cache, ignore_errors=True)
    return prepare(find_source(str(tree), DataSettings(size=SIDE)))


def speed(tree: Path, cache: Path, count: int, repeats: int) -> None:
    import torchvision  # noqa: F401 (its import is not charged to it)

    seconds = defaultdict(list)
    for _ in range(repeats):
        start = time.perf_counter()
        expected = with_image_folder(tree, workers=os.cpu_count() or 1)
        seconds["ImageFolder"].append(time.perf_counter() - start)
        start = time.perf_counter()
        with_freqdiff(tree, cache)
        seconds["freqdiff"].append(time.perf_counter() - start)
    # The best run of each: ImageFolder's time varies by half, and its slow runs would flatter us.
    for name, runs in seconds.items():
        print(f"{name}: {count / min(runs):.0f} images/s (runs: {', '.join(f'{run:.2f}' for run in runs)} s)")
    print(f"speed-up: {min(seconds['ImageFolder']) / min(seconds['freqdiff']):.2f}x")
    squared_error = ((load_images(tree, SIDE) - expected.astype(np.float32)) ** 2).mean(axis=(1, 2, 3))
    overall, worst = 10 * np.log10(255**2 / np.array([squared_error.mean(), squared_error.max()]))
    print(f"PSNR against ImageFolder: {overall:.1f} dB overall, {worst:.1f} dB for the worst image")


def in_a_new_process(tree: Path) -> tuple[float, int]:
    """Seconds from launch to exit, and the peak resident bytes of the process and all its descendants."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-c", PREPARE, str(tree)])
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak


def scale(tree: Path, cache: Path, count: int, repeats: int) -> None:
    seconds, peak = in_a_new_process(tree)
    (output,) = cache.rglob("*.npy")
    print(f"first start: {seconds:.1f} s ({count / seconds:.0f} images/s)")
    print(f"peak memory: {peak / 1e6:.0f} MB; output array: {output.stat().st_size / 1e6:.0f} MB")
    print("second start:", ", ".join(f"{in_a_new_process(tree)[0]:.2f}" for _ in range(repeats)), "s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "scale"])
    parser.add_argument("--folder", type=Path, required=True, help="keeps the JPEGs between runs")
    parser.add_argument(
        "--photograph", type=Path, help="make the JPEGs from this, not scikit-learn's samples"
    )
    parser.add_argument("--quality", type=int, default=90, help="of the JPEGs")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    name = f"{options.photograph.stem if options.photograph else 'samples'}-{options.quality}"
    photos = make_photos(options.folder / name, options.photograph, options.quality)
    mean_bytes = statistics.mean(photo.stat().st_size for photo in photos)
    print(f"{options.images:,} files of {mean_bytes / 1e3:.0f} kB on average")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        tree, cache = link_tree(Path(scratch, "tree"), photos, options.images), Path(scratch, "cache")
        os.environ["FREQDIFF_CACHE"] = str(cache)
        {"speed": speed, "scale": scale}[options.measure](tree, cache, options.images, options.repeats)


if __name__ == "__main__":
    main()
