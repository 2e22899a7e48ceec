"""Figure 2: the forward process under white, low-frequency and high-frequency noise. It trains nothing."""

from dataclasses import dataclass

import torch

from freqdiff.data.treatment import to_signal
from freqdiff.experiments import figures
from freqdiff.experiments.design import Arm, Experiment, Outcome, Results
from freqdiff.noise.families import TwoBand, White
from freqdiff.noise.grid import radial_profile
from freqdiff.report.plots import FORWARD_TIMESTEPS, diffused
from freqdiff.report.sheet import Sheet
from freqdiff.training.protocol import Protocol

NOISES = {"white": White(), "low": TwoBand(0.9), "high": TwoBand(0.1)}
IMAGES = 256


@dataclass(frozen=True)
class Figure2(Experiment):
    name, title, papers_dataset = "figure2", "Figure 2: the forward process", "mnist"

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        return []

    def outcome(self, results: Results) -> Outcome:
        images = to_signal(torch.tensor(results.protocol.dataset.train[:IMAGES]))
        panels, columns = {}, {}
        for name, operator in NOISES.items():
            frames, spectra = [], []
            for t in FORWARD_TIMESTEPS:
                noisy = diffused(images, operator, t, results.protocol.settings.seed)
                frames.append(noisy[0].clone())
                spectra.append(torch.fft.fft2(noisy, norm="ortho").abs().square().mean((0, 1)))
                radii, columns[f"{name} t={t}"] = radial_profile(spectra[-1])
            panels[name if operator.is_white else f"{name} frequencies: {operator}"] = (
                torch.stack(frames),
                torch.stack(spectra),
            )
        columns = {"radius": radii} | columns
        rows = [
            {title: float(values[ring]) for title, values in columns.items()} for ring in range(len(radii))
        ]
        note = (
            f"For each noise: one image, and the mean power spectrum of {len(images)}, DC in the centre. "
            "The schedule is DDPM's. The CSV holds the power in each ring; unit white noise has power 1."
        )
        return Outcome(
            [Sheet("", rows)],
            [note],
            {self.name: figures.forward(panels, results.protocol.dataset.units is None)},
        )
