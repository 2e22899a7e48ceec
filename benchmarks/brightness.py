"""Offset noise against white under stock sampling, on a set of very dark and very light images.

    python -m benchmarks.brightness --dataset IMAGES --out DIR [--strength 0.1] [--set KEY=VALUE]...

Half of the images are squeezed into the darkest fifth of the range, and half into the lightest. It prints the
verdict, then trains one more model with each noise and prints the spread of its samples' mean brightness.
Running it again resumes it.
"""

import argparse
from pathlib import Path

import numpy as np

import freqdiff
from freqdiff.settings.presets import parse_assignments

SPAN = 0.2
PERCENTILES = 5, 25, 50, 75, 95


def dark_and_light(images):
    lowest = 255 * (1 - SPAN) * (np.arange(len(images)) % 2).reshape(-1, 1, 1, 1)
    return (lowest + SPAN * images).round().astype(np.uint8)


def describe(title, images):
    brightness = np.asarray(images).mean((1, 2, 3)) / 255
    spread = " ".join(f"{value:.2f}" for value in np.percentile(brightness, PERCENTILES))
    extreme = np.mean((brightness < SPAN) | (brightness > 1 - SPAN))
    print(f"{title}: brightness {spread} at percentiles {PERCENTILES}; {extreme:.0%} very dark or light")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--strength", type=float, default=0.1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()

    given.out.mkdir(parents=True, exist_ok=True)
    images = dark_and_light(freqdiff.load_images(given.dataset).numpy())
    np.save(dataset := given.out / "dark-and-light.npy", images)
    settings = {"eval.sampler": "stock"} | parse_assignments(given.set)
    options = {"home": given.out / "home", "settings": settings, "local": True}
    offset = freqdiff.Offset(given.strength)
    freqdiff.compare(dataset, [offset], **options)
    describe("real images", images)
    for operator in freqdiff.White(), offset:
        freqdiff.train(dataset, operator, model := given.out / str(operator), **options)
        describe(operator, freqdiff.sample(model, 300))


if __name__ == "__main__":
    main()
