"""When a forward process drowns each frequency of the images."""

from dataclasses import dataclass

import torch

from freqdiff.diffusion.process import Process
from freqdiff.noise.grid import radial_profile


@dataclass(frozen=True)
class Drowning:
    """For each ring of frequencies, as `radial_profile` has them."""

    drowns_at: list[int | None]  # the first timestep with more noise than signal, if there is one
    final_snr: list[float]
    worst_final_snr: float  # of any one frequency and colour axis


def drowning(process: Process) -> Drowning:
    sigma, amplitudes = process.schedule.sigma, process.amplitudes()
    signal = radial_profile(process.spectrum.power.double().mean(0))[1]
    # Variances mix linearly in time, so each ring's can stand for its frequencies'.
    rings = amplitudes.map(lambda w: radial_profile(w.square())[1].sqrt())
    snr = signal / (sigma[:, None] * rings.at(sigma[:, None])) ** 2
    first = torch.count_nonzero(snr >= 1, 0).tolist()
    return Drowning(
        [t if t < len(sigma) else None for t in first], snr[-1].tolist(), process.worst_final_snr()
    )
