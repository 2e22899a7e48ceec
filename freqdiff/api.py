"""The public Python functions. Most mirror a command, and each imports only what it needs.

Data is a name, a path, an array, a tensor, or a torch or Hugging Face `Dataset`.
With `dry_run=True`, those that take options return a `DryRun` in place of their result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.system import as_a_guest

if TYPE_CHECKING:
    from torch import Tensor

    from freqdiff.commands.evaluate import Evaluation
    from freqdiff.commands.inspect import Inspection
    from freqdiff.experiments.design import Reproduction
    from freqdiff.noise.grid import Carry
    from freqdiff.noise.operator import Operator
    from freqdiff.report.result import Result
    from freqdiff.settings.options import Data, Location, Options
    from freqdiff.tracking.registry import AnyOperator
    from freqdiff.training.objective import Objective


@as_a_guest()
def search(
    dataset: Data | None = None,
    family: str | None = None,
    *,
    objective: Objective | None = None,
    space: Location | None = None,
    trials: int | None = None,
    baseline: AnyOperator | None = None,
    **options: Unpack[Options],
) -> Result:
    """Find the best operator of one family (by default, of all families) and test it against `baseline`.

    The baseline is white noise by default.
    `objective(operator, seed)` replaces the built-in training. It returns or yields scores to minimise.
    """
    _refuse_beside_a_cluster("search", options)
    from freqdiff.commands.search import Search

    return _decide(Search(dataset, family, space, trials, options, objective, baseline), options)


@as_a_guest()
def compare(
    dataset: Data,
    operators: Sequence[AnyOperator],
    *,
    seeds: int | None = None,
    baseline: AnyOperator | None = None,
    **options: Unpack[Options],
) -> Result:
    """Compare the given operators on fresh seeds, as a search's confirmation does, without searching."""
    _refuse_beside_a_cluster("compare", options)
    from freqdiff.commands.compare import Compare

    several = isinstance(operators, Sequence) and not isinstance(operators, str)
    listed: Any = operators if several else [operators]
    return _decide(Compare(dataset, listed, seeds, options, baseline), options)


@as_a_guest()
def train(
    dataset: Data,
    operator: AnyOperator | None = None,
    out: Location | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """Train one model into the folder `out`, and score it on the validation split.

    With `continue_from=`, training starts from that model, whose settings and operator are the defaults.
    """
    _refuse_beside_a_cluster("train", options)
    from freqdiff.commands.train import Train

    return _perform(Train(dataset, operator, out, options), options)


@as_a_guest()
def evaluate(target: Data, dataset: Data, **options: Unpack[Options]) -> Evaluation:
    """Score a saved model, or any images, on the test split."""
    from freqdiff.commands.evaluate import Evaluate
    from freqdiff.remote.connection import refuse_download_beside_a_cluster

    job = Evaluate(target, dataset, options)
    refuse_download_beside_a_cluster(job.request.source, options.get("local", False))
    return _perform(job, options)


@as_a_guest()
def inspect(
    dataset: Data,
    operator: AnyOperator | None = None,
    *,
    out: Location | None = None,
    **options: Unpack[Options],
) -> Inspection:
    """Report the images' spectrum, bands of excess power, the effect of `operator`, and operators to try."""
    from freqdiff.commands.inspect import Inspect
    from freqdiff.remote.connection import refuse_download_beside_a_cluster

    job = Inspect(dataset, operator, out, options)
    refuse_download_beside_a_cluster(job.request.source, options.get("local", False))
    return _perform(job, options) if options.get("dry_run") else job.run()


@as_a_guest()
def reproduce(
    experiment: str,
    dataset: Data | None = None,
    *,
    seeds: int | None = None,
    corruptions: Sequence[str] = (),
    unscaled: bool = False,
    out: Location | None = None,
    **options: Unpack[Options],
) -> Reproduction:
    """Run `figure2`, `table1`, `figure3` or `table2` of the paper."""
    _refuse_beside_a_cluster("reproduce", options)
    from freqdiff.commands.reproduce import Reproduce

    corruptions = [corruptions] if isinstance(corruptions, str) else corruptions
    return _perform(Reproduce(experiment, dataset, seeds, corruptions, unscaled, out, options), options)


@as_a_guest()
def sample(
    model: Location,
    n: int,
    *,
    label: str | int | None = None,
    seed: int = 0,
    network: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Tensor:
    """Draw `n` (C, H, W) images from a saved model, as uint8 pictures or values in their original units.

    `label` is the name of a class. Without it, a model with labels draws its classes in their proportions.
    """
    import torch

    from freqdiff.commands.sample import sample_batches

    return torch.cat(list(sample_batches(model, n, seed, settings, label, network)))


@as_a_guest()
def export_pipeline(model: Location, out: Location) -> None:
    """Write a saved model as a diffusers folder that samples with the right noise."""
    from freqdiff.commands.sample import save_pipeline

    save_pipeline(Path(model).expanduser(), Path(out).expanduser())


def load_operator(
    operator: AnyOperator,
    tracking_uri: str | None = None,
    *,
    home: Location | None = None,
    carry: Carry | None = None,
    images: Data | None = None,
) -> Operator:
    """Load an operator from text (`power_law:alpha=-0.5`), a JSON file, a model or `models:/NAME@best`.

    `carry` says how the operator extends to sizes other than the one it was searched at. An operator with no
    size yet takes the size of the (N, C, H, W) `images`, and `data_matched` also takes their spectrum.
    """
    from freqdiff.tracking.registry import find_operator
    from freqdiff.tracking.store import Store

    found = find_operator(operator, Store.of(home, tracking_uri))
    if images is not None:
        from freqdiff.data.spectrum import Spectrum

        power = Spectrum.of_users(images).power
        found = found.fixed_at((power.shape[1], power.shape[2]), power)
    if carry not in (None, "formula") and not found.size:
        raise InputError(f"{found} records no size to carry from: add one, as in power_law:alpha=-1,size=32.")
    return replace(found, carry=carry) if carry else found


def save_operator(operator: Operator, path: Location) -> None:
    from freqdiff.noise.serialization import write_operator

    write_operator(operator, Path(path).expanduser())


def load_images(
    path: Data,
    size: int | tuple[int, int] | None = None,
    *,
    kind: Any = "auto",
    axes: str | None = None,
    shape: Sequence[int] | str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    column: str | None = None,
) -> Tensor:
    """Load the images at `path` as (N, C, H, W), sorted by name: uint8 pictures, or float values."""
    import torch

    from freqdiff.data import dataset
    from freqdiff.data.sources.memory import as_location

    images = dataset.load_images(
        as_location(path),
        size,
        kind=kind,
        axes=axes,
        shape=shape,
        include=include,
        exclude=exclude,
        column=column,
    )
    return torch.from_numpy(images)


def _refuse_beside_a_cluster(command: str, options: Options) -> None:
    """Raise if a cluster is up. Python calls are not forwarded, as their results would stay on the head."""
    from freqdiff.remote.connection import find_head

    remedy = f"run `freqdiff {command}`, call this on the head, or pass local=True to use this machine."
    try:
        head = find_head(local=options.get("local", False))
    except FreqdiffError as error:
        raise InputError(f"a cluster may be up, but its provider cannot be asked: {remedy}") from error
    if head:
        raise InputError(f"cluster {head.cluster} is up, and this call would leave it idle: {remedy}")


def _perform(job: Any, options: Options) -> Any:
    from freqdiff.terminal import announce

    announce(job.plan())
    return job.dry_run() if options.get("dry_run") else job.run()


def _decide(job: Any, options: Options) -> Any:
    from freqdiff.report.words import verdict_lines
    from freqdiff.terminal import console

    result = _perform(job, options)
    if not options.get("dry_run"):
        console.print(*verdict_lines(result), f"Report: {result.report}", sep="\n")
    return result
