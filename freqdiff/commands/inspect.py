"""The `inspect` command: the images' spectrum and an operator's effect on it, with no training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from freqdiff.commands.job import Job
from freqdiff.commands.overview import Overview, cached_contact_sheet
from freqdiff.commands.plan import Plan, plan
from freqdiff.commands.request import Request
from freqdiff.data.spectrum import Excess, Spectrum, excess_bands, fitted_slope
from freqdiff.diffusion.process import SnrProfile, snr_profile
from freqdiff.files import folder_atomically, require_empty, write_json
from freqdiff.noise.families import White
from freqdiff.noise.grid import radial_profile
from freqdiff.noise.operator import Operator
from freqdiff.report.contact_sheet import SHEET_FILE, save_contact_sheet
from freqdiff.settings.options import Data, Location, Options
from freqdiff.tracking.registry import AnyOperator
from freqdiff.training.model import new_process
from freqdiff.training.protocol import Protocol
from freqdiff.tuning.proposals import misfit, suggest
from freqdiff.tuning.space import find_spaces


@dataclass(frozen=True)
class Inspection:
    radii: list[float]
    power: list[float]  # the power in the ring at each radius; unit white noise has 1
    slope: float | None
    bands: list[Excess]
    operator: Operator
    snr_profile: SnrProfile
    suggestions: list[Operator]  # at most one for each family, the best fit to the spectrum first
    recipe: str
    may_be_shrunk: bool
    images: Overview
    contact_sheet: Path

    @property
    def omit(self) -> str | None:
        """Return the value to pass as `--omit`, or None if no band has excess power."""
        return ",".join(str(excess.band) for excess in self.bands) or None

    def as_json(self) -> dict[str, Any]:
        return {
            "images": self.images.as_json(),
            "contact_sheet": str(self.contact_sheet),
            "spectrum": {"radius": self.radii, "power": self.power},
            "slope": self.slope,
            "bands": [{**e.band._asdict(), "ratio": e.ratio, "omit": str(e.band)} for e in self.bands],
            "omit": self.omit,
            "operator": str(self.operator),
            **vars(self.snr_profile),
            "suggestions": list(map(str, self.suggestions)),
        }


class Inspect(Job):
    scores = trains = False

    def __init__(
        self, dataset: Data, operator: AnyOperator | None, out: Location | None, options: Options
    ) -> None:
        self.request = Request.check(
            dataset, options | {"local": True}, operators=[White() if operator is None else operator]
        )
        [self.operator] = self.request.operators
        self.out = Path(out).expanduser() if out else None
        if self.out:
            require_empty(self.out)

    def plan(self) -> Plan:
        lines = plan(self.request, ours=False, operator=str(self.operator))
        return {topic: lines[topic] for topic in ("data", "operator", "downloads")}

    def prepare(self) -> Protocol:
        protocol = self.request.protocol()
        self.operator = protocol.fitted(self.operator)
        self.process = new_process(protocol.settings, self.operator, protocol.spectrum())
        return protocol

    def run(self) -> Inspection:
        protocol, settings = self.check_and_prepare(), self.request.settings
        spectrum, source, data = protocol.spectrum(), self.request.source, settings.data
        # An omitted band leaves a hole in the spectrum, which would make its neighbours look like excess.
        unfiltered = Spectrum.of(protocol.dataset, settings.band.model_copy(update={"omit": None}))
        bands = excess_bands(unfiltered)
        radii, power = radial_profile(spectrum.power.double().mean(0))
        inspection = Inspection(
            radii.tolist(),
            power.tolist(),
            fitted_slope(unfiltered, bands),
            bands,
            self.operator,
            snr_profile(self.process),
            self._suggestions(spectrum.power),
            settings.recipe,
            not (source and source.named) and not data.crop and bool(data.size or protocol.size == (64, 64)),
            self.request.overview,
            self.out.absolute() / SHEET_FILE if self.out else cached_contact_sheet(protocol.dataset),
        )
        if self.out:
            self._write(inspection, spectrum, self.out)
        return inspection

    def _suggestions(self, power: torch.Tensor) -> list[Operator]:
        recipe, size = self.request.settings.recipe, (power.shape[1], power.shape[2])
        found = [suggest(space.on(size, power), recipe) for space in find_spaces(None, None)]
        return sorted(filter(None, found), key=lambda operator: misfit(operator, power, recipe))

    def _write(self, inspection: Inspection, spectrum: Spectrum, out: Path) -> None:
        from freqdiff.report.figures import save_figure
        from freqdiff.report.plots import inspection_figure

        with folder_atomically(out) as draft:
            write_json(draft / "inspection.json", inspection.as_json())
            save_contact_sheet(self.request.images, draft)
            figure = inspection_figure(
                spectrum, inspection.bands, inspection.operator, inspection.snr_profile
            )
            save_figure(figure, draft / "inspection")
