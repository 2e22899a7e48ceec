"""A request, checked whole before any work: data, settings and where it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import call
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from freqdiff.data.dataset import prepare
from freqdiff.data.sources import Source, find_source
from freqdiff.data.spectrum import Spectrum
from freqdiff.errors import InputError, unknown
from freqdiff.metrics.scorer import Runner, Scorer
from freqdiff.metrics.weights import find_weights, pending_downloads
from freqdiff.progress import Download, console
from freqdiff.runtime.cluster import cluster_address, survey
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.settings.presets import flatten, override, preset_settings, read_settings_file
from freqdiff.settings.sections import Settings
from freqdiff.tracking.store import Store
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.protocol import Protocol, slug
from freqdiff.training.trial import Task

Location = str | Path


class Options(TypedDict, total=False):
    """The keywords that every job takes, named as the command's flags are."""

    preset: str | None
    recipe: str | None
    seed: int | None
    settings: Mapping[str, Any] | Location | None
    home: Location | None
    name: str | None
    data_dir: Location | None
    workers: int | None
    storage: str | None
    local: bool


def typed_changes(options: Options) -> dict[str, Any]:
    given = options.get("settings") or {}
    return read_settings_file(Path(given).expanduser()) if isinstance(given, Location) else flatten(given)


@dataclass(frozen=True)
class Request:
    dataset: str
    source: Source
    preset: str
    settings: Settings
    placement: Placement
    store: Store
    name: str | None
    data_dir: Path | None

    @classmethod
    def check(
        cls, dataset: Location, options: Options, flags: Mapping[str, Any] = {}, base: Settings | None = None
    ) -> Self:
        """`flags` are settings that have a flag of their own. `base` stands in for the preset."""
        if not isinstance(dataset, Location):
            raise InputError(
                f"dataset should be a name or a path, not {type(dataset).__name__}: save arrays as .npy."
            )
        for key in options.keys() - Options.__annotations__.keys():
            raise unknown("keyword", key, Options.__annotations__)
        changes = typed_changes(options)
        flags = {"recipe": options.get("recipe"), "seed": options.get("seed"), **flags}
        flags |= {"run.workers": options.get("workers"), "run.storage": options.get("storage")}
        changes |= {key: value for key, value in flags.items() if value is not None}
        address = None if options.get("local") else cluster_address()
        nodes = survey(address) if address else [this_machine()]
        on_gpu = changes.get("run.device") != "cpu" and any(node.gpus for node in nodes)
        preset = options.get("preset") or ("standard" if on_gpu else "quick")
        settings = override(base or preset_settings(preset), changes)
        if (name := options.get("name")) is not None and name != slug(name):
            raise InputError(f"--name {name!r} cannot name a folder: try {slug(name)}.")
        data_dir = Path(given).expanduser() if (given := options.get("data_dir")) else None
        if data_dir and not data_dir.is_dir():
            raise InputError(
                f"--data-dir {data_dir} is not a folder: give the one that `freqdiff fetch` filled."
            )
        store = Store.of(options.get("home"))
        if store.home.exists() and not store.home.is_dir():
            raise InputError(f"--home {store.home} is a file: give a folder.")
        named = str(dataset.expanduser().absolute()) if isinstance(dataset, Path) else dataset
        source = find_source(named, settings.data, data_dir)
        if not source.named and not named.startswith("hf:"):
            named = str(Path(named).expanduser().absolute())
        return cls(
            named, source, preset, settings, Placement.on(nodes, settings.run, address), store, name, data_dir
        )

    def downloads(self) -> list[Download]:
        return pending_downloads(self.settings.eval.extractor, self.data_dir) + self.source.downloads()

    def prepare(self) -> "Prepared":
        # Weights first: better to miss them now than after an hour of preparing images.
        weights = find_weights(self.settings.eval.extractor, self.data_dir)
        dataset = prepare(self.source)
        channels, height, width = dataset.train.shape[1:]
        counts = ", ".join(
            f"{len(getattr(dataset, split)):,} {split}" for split in ("train", "validation", "test")
        )
        console.print(f"Images: {counts}; {height}×{width}, {'grey' if channels == 1 else 'colour'}.")
        for note in dataset.notes:
            console.print(note)
        return Prepared(Protocol(dataset, self.settings, self.placement.device), weights)


class Prepared:
    """The images and what is computed from them once."""

    def __init__(self, protocol: Protocol, weights: Path) -> None:
        self.protocol, self.weights = protocol, weights
        self.dataset, self.settings = protocol.dataset, protocol.settings
        self._scorers: dict[str, Scorer] = {}

    @property
    def size(self) -> tuple[int, int]:
        return self.dataset.train.shape[2], self.dataset.train.shape[3]

    def scorer(self, split: str, on: Runner = call) -> Scorer:
        scoring = self.settings.eval
        if split not in self._scorers:
            reference = np.asarray(getattr(self.dataset, split)[: scoring.references])
            key = f"{self.dataset.fingerprint}/{split}"
            self._scorers[split] = Scorer.build(
                scoring.extractor,
                scoring.input_px,
                self.weights,
                reference,
                key,
                on,
                self.protocol.device == "cuda",
            )
        return self._scorers[split]

    def real_score(self, split: str, count: int | None = None, on: Runner = call) -> dict[str, float]:
        """What real training images score: the floor that sample counts this small impose."""
        real = np.asarray(self.dataset.train[: count or self.settings.eval.samples])
        return self.scorer(split).real_floor(real, on)

    def task(self, split: str, checkpoints: Checkpoints, threads: int, on: Runner = call) -> Task:
        return Task(
            images=np.asarray(self.dataset.train),  # a plain array, which Ray shares without a copy
            spectrum=Spectrum.of(self.dataset),
            scorer=self.scorer(split, on),
            settings=self.settings,
            sampler_steps=self.protocol.sampler_steps(split),
            evaluations=1 if split == "test" else self.settings.run.evaluations,
            device=self.protocol.device,
            threads=threads,
            checkpoints=checkpoints,
        )
