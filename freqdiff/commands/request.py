"""A command's data, settings, operators and placement, all checked before any work starts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from freqdiff.commands.overview import Overview
from freqdiff.commands.prepared import Prepared
from freqdiff.data.bands import BandTransform, kept_frequencies
from freqdiff.data.dataset import Dataset, prepare
from freqdiff.data.preprocess.resize import DEFAULT_SIDE
from freqdiff.data.sources.memory import as_location
from freqdiff.data.sources.resolve import Source, find_source
from freqdiff.diffusion.recipes import RECIPES
from freqdiff.diffusion.stock import STOCK
from freqdiff.errors import InputError, unknown
from freqdiff.files import digest, require_writable
from freqdiff.metrics.weights import find_weights, pending_downloads
from freqdiff.noise.families import DataMatched
from freqdiff.noise.operator import Operator, Size
from freqdiff.runtime.cluster import cluster_address, scratch_root, survey
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.settings.options import OPTIONS, Data, Location, Options
from freqdiff.settings.presets import flatten, from_preset, override, read_settings_file
from freqdiff.settings.searchable import with_searched
from freqdiff.settings.sections import Settings, as_setting
from freqdiff.terminal import Download, announce, console
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.registry import AnyOperator, find_operator
from freqdiff.tracking.storage import Storage
from freqdiff.tracking.store import Store
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.model import check_own_model, read_scheduler, starting_weights
from freqdiff.training.protocol import AnyProtocol, Protocol, slug
from freqdiff.training.stock import stock_sampler
from freqdiff.user_code import UserFunction


def typed_changes(options: Options, files: bool = True) -> dict[str, Any]:
    """Return the `settings` option by dotted keys. In a list of files and mappings, the later ones win."""
    given = options.get("settings") or []
    changes: dict[str, Any] = {}
    for layer in given if isinstance(given, list) else [given]:
        if not isinstance(layer, Location):
            changes |= flatten(layer)
        elif files:
            changes |= read_settings_file(Path(layer).expanduser())
    return changes


def flagged_changes(options: Options) -> dict[str, Any]:
    """Return `typed_changes`, overridden by the settings that have keywords of their own."""
    given: Mapping[str, Any] = options
    flags = {flag.setting: as_setting(given.get(name)) for name, flag in OPTIONS.items() if flag.setting}
    return typed_changes(options) | {setting: value for setting, value in flags.items() if value is not None}


@dataclass(frozen=True)
class Request:
    dataset: str
    source: Source | None  # None for a user's own objective that names no images
    preset: str
    settings: Settings
    placement: Placement
    store: Store
    name: str | None
    data_dir: Path | None
    operators: Sequence[Operator] = ()

    @classmethod
    def check(
        cls,
        dataset: Data | None,
        options: Options,
        flags: Mapping[str, Any] = {},
        base: Settings | None = None,
        operators: Sequence[AnyOperator] = (),
    ) -> Self:
        """Build a request. `flags` are settings from the command's own flags. `base` replaces the preset."""
        for key in options.keys() - OPTIONS.keys():
            raise unknown("keyword", key, OPTIONS)
        if options.get("continue_from"):
            raise InputError("only train continues a saved model.")
        changes = flagged_changes(options) | {key: value for key, value in flags.items() if value is not None}
        address = None if options.get("local") else cluster_address()
        nodes = survey(address) if address else [this_machine(changes.get("run.device", "auto"))]
        on_gpu = changes.get("run.device") != "cpu" and any(node.gpus for node in nodes)
        preset = options.get("preset") or ("standard" if on_gpu else "quick")
        settings = override(base, changes) if base else from_preset(preset, changes)
        store = Store.of(options.get("home"))
        if store.home.exists() and not store.home.is_dir():
            raise InputError(f"--home {store.home} is a file: give a folder.")
        if settings.run.storage and any(str(given).startswith("models:") for given in operators):
            Storage(settings.run.storage).restore(store.home)  # The search may have run on another cluster.
        found = [find_operator(operator, store) for operator in operators]
        if not base and (brought := _brought_by(found, settings, changes)):
            settings = from_preset(preset, brought | changes)
        settings, found = _sharing_settings(found, settings, typed_changes(options, files=False))
        if (name := options.get("name")) is not None and name != slug(name):
            raise InputError(f"--name {name!r} cannot name a folder: try {slug(name)}.")
        data_dir = Path(given).expanduser() if (given := options.get("data_dir")) else None
        if data_dir and not data_dir.is_dir():
            raise InputError(
                f"--data-dir {data_dir} is not a folder: give the one that `freqdiff fetch` filled."
            )
        if not isinstance(dataset, Location | None):
            dataset = as_location(dataset, settings.data)
            console.print(f"The data is read from {dataset}, which commands take as --dataset.")
        named = str(dataset.expanduser().absolute()) if isinstance(dataset, Path) else dataset or ""
        source = None if dataset is None else find_source(named, settings.data, data_dir)
        if source and not source.named and not named.startswith("hf:"):
            named = str(Path(named).expanduser().absolute())
        placement = Placement.on(nodes, settings.run, address)
        return cls(named, source, preset, settings, placement, store, name, data_dir, found)

    def downloads(self, scores: bool = True) -> list[Download]:
        return (self.weights_downloads() if scores else []) + (self.source.downloads() if self.source else [])

    def weights_downloads(self) -> list[Download]:
        extractor = self.settings.eval.pretrained
        return pending_downloads(extractor, self.data_dir) if extractor else []

    @property
    def expected_size(self) -> Size:
        """Return the size expected before the download. An unnamed set gets at most the default size."""
        side = self.source.named.side if self.source and self.source.named else DEFAULT_SIDE
        return self.settings.data.size or (side, side)

    @property
    def expected_shape(self) -> tuple[int, int, int]:
        """Return `expected_size` after the channels of a named set, or else those that the network takes."""
        if self.source and self.source.named and self.source.named.channels:
            return self.source.named.channels, *self.expected_size
        unet, folded = self.settings.own.unet_config, self.settings.network.unshuffle**2
        return (unet.get("in_channels", 3) // folded if unet else 3), *self.expected_size

    def check_at(self, size: Size, trains: bool) -> None:
        """Raise the errors of `prepare` that can be found before the images are downloaded."""
        settings, named = self.settings, self.source.named if self.source else None
        BandTransform.of(settings.band, size)
        if function := settings.eval.own_function:
            UserFunction.read(function).function  # noqa: B018 (reading the property runs the user's file)
        read_scheduler(settings)
        if trains:
            check_own_model(settings, named.channels if named else None, size)
        if trains and settings.own.weights:
            starting_weights(settings)
        if trains:
            stock_sampler(settings, size)
        for operator in self.operators:
            if operator.table or operator.family != DataMatched.family:
                operator.fixed_at(size).trainable(*size, kept_frequencies(settings.band.omitted, *size))

    def check_places(self) -> None:
        """Check that the record, the checkpoints and Ray's files can be written."""
        require_writable(self.store.home, "--home")
        self.store.require_intact()
        if not self.placement.address:
            require_writable(scratch_root(), "RAY_TMPDIR")
        if storage := self.settings.run.storage:
            Checkpoints(storage).check_writable()

    def ledger_for(self, protocol: AnyProtocol, label: str, **question: Any) -> Ledger:
        """Return the job's ledger. Unless named, its folder follows from the protocol, seed and question."""
        identity = {**protocol.as_json(), "seed": self.settings.seed, **question}
        name = self.name or f"{slug(protocol.subject)}-{label}-{digest(identity)[:8]}"
        return Ledger(self.store.home / "searches" / name, identity).checked()

    def prepare(self, trains: bool = True) -> Prepared:
        return Prepared(self.protocol(), self.extractor_weights, trains)

    def extractor_weights(self) -> Path | None:
        """Return the path of the pretrained extractor's weights, if any, downloading them if needed."""
        return self._extractor_weights

    @cached_property
    def _extractor_weights(self) -> Path | None:
        extractor = self.settings.eval.pretrained
        return find_weights(extractor, self.data_dir) if extractor else None

    @cached_property
    def images(self) -> Dataset:
        assert self.source
        return prepare(self.source)

    @cached_property
    def overview(self) -> Overview:
        return Overview.of(self.images)

    def protocol(self) -> Protocol:
        """Read the images, and complete the plan with what was found."""
        announce(self.overview.as_plan(), "Read")
        for note in self.images.notes:
            console.print(note)
        # This refuses a band that the images lack.
        BandTransform.of(self.settings.band, self.images.train.shape[2:])
        return Protocol(self.images, self.settings, self.placement.device)


def _brought_by(
    operators: Sequence[Operator], settings: Settings, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the recipe, schedule and sampling that the operators were found under, unless overridden."""
    found = [operator for operator in operators if operator.recipe]
    if "recipe" in changes:  # A schedule carries over only to a recipe with the same kind of scheduler.
        alike = [name for name, r in RECIPES.items() if r.scheduler == RECIPES[settings.recipe].scheduler]
        found = [operator for operator in found if operator.recipe in alike]
    brought = {}
    for key, flag, values, chosen in (
        ("recipe", "--recipe", {operator.recipe for operator in found}, False),
        ("own.scheduler", "--scheduler", {operator.scheduler for operator in found}, settings.own.scheduler),
    ):
        if chosen or key in changes or not values:
            continue
        if len(values) > 1:
            raise InputError(
                f"these operators were found under different {flag[2:]}s: choose one with {flag}."
            )
        if (value := values.pop()) != flatten(settings.model_dump())[key]:
            console.print(f"Using the {flag[2:]} that {found[0]} was found under. {flag} overrides it.")
            brought[key] = value
    if "eval.sampler" not in changes and any(operator.stock for operator in found):
        if not all(operator.stock for operator in found):
            raise InputError(
                "only some of these operators were found under stock sampling: set eval.sampler."
            )
        console.print(f"Using the stock sampling that {found[0]} was found under. eval.sampler overrides it.")
        brought["eval.sampler"] = STOCK
    return brought


def _sharing_settings(
    operators: Sequence[Operator], settings: Settings, chosen: Mapping[str, Any]
) -> tuple[Settings, list[Operator]]:
    """Make each searched setting on which the operators agree the whole job's, unless it is `chosen`.

    White noise then trains with it too, so that a comparison stays about the noise. A settings file does
    not count as a choice, because it is usually the one whose values the search set out to improve.
    """
    values: dict[str, set[float]] = defaultdict(set)
    for operator in operators:
        try:
            with_searched(settings, {key: value for key, value in operator.settings if key not in chosen})
        except InputError as error:
            raise InputError(f"{operator} comes with a setting that does not fit: {error}") from None
        for key, value in operator.settings:
            values[key].add(value)
    agreed = {key: min(found) for key, found in values.items() if len(found) == 1}
    for key in values:
        if key not in chosen and key in agreed:
            tuned = "It suits the network and budget that it was tuned for"
            console.print(f"Using the operator's {key}={agreed[key]:g}. {tuned}, and --set overrides it.")
        elif key in agreed:
            console.print(f"Using your {key}={chosen[key]} in place of the operator's {agreed[key]:g}.")
        elif key in chosen:
            raise InputError(
                f"the operators name different values of {key}: drop it from --set, or from them."
            )
    rest = ({key: value for key, value in operator.settings if key not in agreed} for operator in operators)
    shared = {key: value for key, value in agreed.items() if key not in chosen}
    return with_searched(settings, shared), list(map(Operator.with_settings, operators, rest))
