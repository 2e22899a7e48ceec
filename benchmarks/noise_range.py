"""A well-trained network, sampled over the data's noise range and over its whole schedule.

    python -m benchmarks.noise_range --dataset CIFAR [--samples 64]

Both sides start from the same draws, so their scores differ by little but the range.
"""

import argparse

import torch
from diffusers import UNet2DModel

from benchmarks.measurements import prepared
from freqdiff import White
from freqdiff.data.bands import to_pixels
from freqdiff.diffusion.process import Process
from freqdiff.settings.presets import preset_settings

MODEL = "google/ddpm-cifar10-32"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--samples", type=int, default=64)
    given = parser.parse_args()
    data, scoring = prepared(given.dataset), preset_settings("standard").eval
    unet = UNet2DModel.from_pretrained(MODEL).to(memory_format=torch.channels_last)
    process = Process(White(), data.protocol.spectrum())
    white = torch.randn(given.samples, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for among in range(len(process.schedule.sigma)), process.noise_range():
        timesteps = process.schedule.timesteps(scoring.steps, among)
        signal = process.on("cpu").reverse(lambda x, t: unet(x, t).sample, white, timesteps, scoring.sampler)
        start, finish = process.schedule.sigma[timesteps[[0, -1]]]
        print(f"σ from {start:.3g} to {finish:.3g}: {data.scorer('test').score(to_pixels(signal))}")


if __name__ == "__main__":
    main()
