"""The commands, and their forwarding to a cluster. Imports are deferred, so that `--help` is instant."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Context, Exit, Option, Typer

import freqdiff
from freqdiff.cli import summary
from freqdiff.cli.flags import as_typed, job_options, typed_settings, typed_storage, with_shared_flags
from freqdiff.cli.summary import report
from freqdiff.data.sources.catalog import NAMED_SETS
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import FAMILY_NAMES
from freqdiff.terminal import announce, console

if TYPE_CHECKING:
    from freqdiff.remote.connection import Head
    from freqdiff.remote.forward import Outcome
    from freqdiff.tracking.store import Store


app = Typer(
    help="Find the best frequency-shaped forward noise for a diffusion model, "
    "and check that it beats white noise.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
OPERATOR_FORMS = "white, power_law:alpha=-0.5, my.py:fn:angle=1, a JSON file, or models:/NAME@best."
FAMILY_HELP = (
    f"{', '.join(FAMILY_NAMES)}, "
    "several with commas, auto for all but white (default), or your own as my.py:fn."
)
Dataset = Annotated[
    str, Option(metavar="NAME|PATH", help=f"{', '.join(NAMED_SETS)}, hf:OWNER/NAME, or your own images.")
]
Baseline = Annotated[
    str | None, Option(metavar="OPERATOR", help="What you train with today. Default: white noise.")
]
Stored = Annotated[
    str | None, Option(metavar="s3://...", help="First take the searches that jobs kept under this storage.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"freqdiff {freqdiff.__version__}")
        raise Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer takes the flags that precede a command's name from this function."""


@app.command()
@with_shared_flags
def search(
    context: Context,
    dataset: Dataset,
    family: Annotated[str | None, Option(metavar="NAME", help=FAMILY_HELP)] = None,
    space: Annotated[
        Path | None, Option(metavar="FILE", help="Your edit of a file in search_spaces/.")
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="With the baseline. Raise to extend.")] = None,
    baseline: Baseline = None,
) -> None:
    """Find the best operator, and test it against white noise or your baseline."""
    if head := _head_for(context):
        _forward(context, head)
    from freqdiff.commands.search import Search

    job = Search(dataset, family, space, trials, job_options(context), baseline=baseline)
    _perform(context, job, summary.of_search)


@app.command()
@with_shared_flags
def compare(
    context: Context,
    dataset: Dataset,
    operators: Annotated[
        list[str], Option("--operator", metavar="OPERATOR", help=f"Repeat it. {OPERATOR_FORMS}")
    ],
    seeds: Annotated[
        int | None, Option(metavar="N", help="Exactly this many fresh seeds. Default: until decided.")
    ] = None,
    baseline: Baseline = None,
) -> None:
    """Test operators against white noise, or another baseline, on fresh seeds."""
    if head := _head_for(context):
        _forward(context, head)
    from freqdiff.commands.compare import Compare

    job = Compare(dataset, operators, seeds, job_options(context), baseline)
    _perform(context, job, summary.of_comparison)


@app.command()
@with_shared_flags
def train(
    context: Context,
    dataset: Dataset,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")],
    operator: Annotated[str | None, Option("--operator", metavar="OPERATOR", help=OPERATOR_FORMS)] = None,
) -> None:
    """Train a final model with any operator."""
    if head := _head_for(context):
        from freqdiff.commands.saved import trust
        from freqdiff.user_code import UserFunction

        # The model comes home to be sampled. Its network's file may exist only on the head.
        with suppress(InputError):
            trust(UserFunction.read(context.params["network"] or ""))
        _forward(context, head, out)
    from freqdiff.commands.train import Train

    _perform(context, Train(dataset, operator, out, job_options(context)), summary.of_training)


@app.command()
@with_shared_flags
def sample(
    context: Context,
    model: Annotated[Path, Argument(metavar="MODEL", help="A folder that train wrote.")],
    count: Annotated[int, Option("-n", metavar="N", help="How many images.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the PNGs, or float TIFFs.")],
    label: Annotated[
        str | None, Option(metavar="CLASS", help="Only this class. Default: all, in the data's proportions.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same images.")] = 0,
) -> None:
    """Draw images from a model, with the noise it was trained on."""
    from freqdiff.commands.sample import save_samples

    network = context.params["network"]
    save_samples(model, count, seed, typed_settings(context), out.expanduser(), label, network)
    report(context.params, f"Wrote {count:,} images to {out}.", {"count": count, "out": str(out.absolute())})


@app.command()
@with_shared_flags
def evaluate(
    context: Context,
    target: Annotated[
        Path, Argument(metavar="MODEL|IMAGES", help="A folder that train wrote, or any images.")
    ],
    dataset: Dataset,
) -> None:
    """Score a model or images on the test split."""
    from freqdiff.commands.evaluate import Evaluate
    from freqdiff.remote.connection import refuse_download_beside_a_cluster

    job = Evaluate(target, dataset, job_options(context))
    refuse_download_beside_a_cluster(job.request.source, context.params["local"])
    _perform(context, job, summary.of_evaluation)


@app.command()
@with_shared_flags
def inspect(
    context: Context,
    dataset: Dataset,
    operator: Annotated[str | None, Option("--operator", metavar="OPERATOR", help=OPERATOR_FORMS)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for a figure and the JSON.")] = None,
) -> None:
    """Look at the images' spectrum, and get bands to omit and operators to try. It trains nothing."""
    from freqdiff.commands.inspect import Inspect
    from freqdiff.remote.connection import refuse_download_beside_a_cluster

    job = Inspect(dataset, operator, out, job_options(context))
    refuse_download_beside_a_cluster(job.request.source, context.params["local"])
    _perform(context, job, summary.of_inspection)


@app.command()
@with_shared_flags
def reproduce(
    context: Context,
    experiment: Annotated[
        str, Argument(metavar="figure2|table1|figure3|table2", help="table2 has Figure 4.")
    ],
    dataset: Annotated[
        str | None, Option(metavar="NAME|PATH", help="Any images. Default: the paper's.")
    ] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Default: 3. Raise it to extend.")] = None,
    corruptions: Annotated[
        list[str] | None,
        Option(
            "--corrupt", metavar="A:B[:STRENGTH]", help="Instead of the paper's bands. Repeat it for table2."
        ),
    ] = None,
    unscaled: Annotated[
        bool, Option("--unscaled", help="Sweep Eq. 12 as written, not at variance 1.")
    ] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for a copy of the results.")] = None,
) -> None:
    """Run one of the paper's experiments, and write its table or figure."""
    if head := _head_for(context):
        _forward(context, head, out)
    from freqdiff.commands.reproduce import Reproduce

    job = Reproduce(experiment, dataset, seeds, corruptions or [], unscaled, out, job_options(context))
    _perform(context, job, summary.of_reproduction)


@app.command()
@with_shared_flags
def fetch(
    context: Context,
    to: Annotated[Path, Option(metavar="DIR", help="The folder to copy across and pass as --data-dir.")],
    datasets: Annotated[
        list[str] | None, Option("--dataset", metavar="NAME", help="Repeat it for more.")
    ] = None,
    preset: Annotated[
        str, Option(metavar="NAME", help="quick fetches only the part that it uses.")
    ] = "standard",
) -> None:
    """Gather weights and data for a machine without a network."""
    from freqdiff.commands.fetch import Fetch

    _perform(context, Fetch(to, datasets or [], preset, typed_settings(context)), summary.of_fetch)


@app.command()
@with_shared_flags
def export(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="A folder that train wrote.")] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Which search. Default: the latest.")
    ] = None,
    storage: Stored = None,
) -> None:
    """Copy a search into a folder that opens anywhere, or write MODEL as a diffusers folder."""
    if model:
        from freqdiff.commands.sample import save_pipeline

        save_pipeline(model.expanduser(), out.expanduser())
        report(context.params, summary.of_pipeline(out), {"out": str(out.absolute())})
        return
    if head := _head_for(context):
        _export_from_head(context, head, out)
    from freqdiff.tracking.export import UNFINISHED_FILE, export_search

    name = export_search(_store(context), name, out.expanduser())
    finished = not (out.expanduser() / UNFINISHED_FILE).exists()
    content = {"name": name, "finished": finished, "out": str(out.absolute())}
    report(context.params, summary.of_export(name, finished, out), content)


@app.command("list")
@with_shared_flags
def list_(context: Context) -> None:
    """Show past searches and other jobs with their verdicts, the latest last."""
    from freqdiff.tracking.history import history
    from freqdiff.tracking.store import Store

    home = context.params["home"]
    if head := _head_for(context):
        from freqdiff.remote.record import Record

        (record := Record(head, home)).fetch()
        record.describe()
        home = record.home
    jobs = history(store := Store.of(home))
    report(context.params, summary.of_list(jobs, store.home), {"jobs": list(map(asdict, jobs))})


@app.command()
@with_shared_flags
def ui(
    context: Context,
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="Default: 5000, or a free one.")
    ] = None,
    storage: Stored = None,
) -> None:
    """Serve the MLflow UI on this machine, or through a tunnel from the head, and print the links to open."""
    if head := _head_for(context):
        _tunnel(context, head, port)
    from freqdiff.remote.jobs import end_with_connection
    from freqdiff.tracking.ui import new_links, server_links, serving

    if context.params["relay"]:
        end_with_connection()
    store = _store(context)
    if store.is_server:
        print(summary.of_links(server_links(store)))
        return
    with serving(store, port) as server:
        console.print(f"Showing {store.folder}. Runs appear as they start. Ctrl-C stops the server.")
        for found in new_links(server):
            print(summary.of_links(found), flush=True)
    raise FreqdiffError(f"the MLflow server stopped by itself: see {store.folder / 'ui.log'}.")


def _store(context: Context) -> "Store":
    """Return the store that `ui` or `export` reads, with whatever --storage holds added to its home."""
    from freqdiff.tracking.storage import Storage
    from freqdiff.tracking.store import Store

    store = Store.of(context.params["home"])
    if storage := context.params["storage"]:
        Storage(storage).restore(store.home, with_model_of=context.params.get("name") or "")
    return store


def _perform(context: Context, job: Any, summarise: Callable[[Any, dict[str, Any]], str]) -> None:
    announce(job.plan())
    with redirect_stdout(sys.stderr):
        result = job.dry_run() if context.params["dry_run"] else job.run()
    text = str(result) if context.params["dry_run"] else summarise(result, context.params)
    report(context.params, text, result.as_json())


def _head_for(context: Context) -> "Head | None":
    from freqdiff.remote.connection import find_head

    if head := find_head(context.params["cluster"], context.params["local"]):
        head.check()
        console.print(f"Using cluster {head.cluster} ({head.login}). --local uses this machine instead.")
    return head


def _forward(context: Context, head: "Head", out: Path | None = None) -> NoReturn:
    from freqdiff.remote.forward import run_job

    command, given = str(context.command.name), as_typed(context, "out", "json")
    _end(context, run_job(head, command, given, out and out.expanduser(), typed_storage(context)))


def _export_from_head(context: Context, head: "Head", out: Path) -> NoReturn:
    from freqdiff.remote.forward import bring_export

    outcome = bring_export(head, as_typed(context, "out", "json"), out.expanduser())
    if not outcome.status:
        text = summary.of_export(outcome.content["name"], outcome.content["finished"], out)
        report(context.params, text, outcome.content | {"out": str(out.absolute())})
    raise Exit(outcome.status)


def _tunnel(context: Context, head: "Head", port: int | None) -> NoReturn:
    from freqdiff.remote.forward import serve_ui

    raise Exit(serve_ui(head, as_typed(context, "port"), port))


@app.command()
@with_shared_flags
def stop(
    context: Context,
    job: Annotated[str | None, Argument(metavar="[JOB]", help="Needed only if several are running.")] = None,
) -> None:
    """Stop a job that runs on the cluster, and copy its record here."""
    from freqdiff.remote import jobs
    from freqdiff.remote.forward import stop_job

    if head := _head_for(context):
        _end(context, stop_job(head, as_typed(context)))
    text, home = jobs.stop(job)
    report(context.params, text, {"home": home})


@app.command(hidden=True)
def attach(job: str, fingerprint: str, words: list[str]) -> None:
    """On the head: what `forward` runs."""
    from freqdiff.remote import jobs
    from freqdiff.remote.forward import code_fingerprint

    if fingerprint != code_fingerprint():
        console.print("note: the cluster's copy of freqdiff differs from yours. `ray up` again to update it.")
    raise Exit(jobs.attach(job, [*jobs.FREQDIFF, *words]))


@app.command(hidden=True)
def receive(incoming: Path, home: Path) -> None:
    """On the head: take the ledgers that another machine sent."""
    from freqdiff.remote import record

    record.receive(incoming, home)


def _end(context: Context, outcome: "Outcome") -> NoReturn:
    if not outcome.status:
        report(context.params, outcome.text, outcome.content)
    raise Exit(outcome.status)
