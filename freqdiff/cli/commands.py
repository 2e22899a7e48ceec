"""The commands. Each imports its work late, so that `--help` is instant."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from freqdiff.cli import cluster, flags, summary
from freqdiff.cli.flags import OPERATOR_FORMS, job_options, typed_settings
from freqdiff.cli.summary import report
from freqdiff.errors import FreqdiffError
from freqdiff.progress import console

app = Typer(
    help="Find the best frequency-shaped forward noise for a diffusion model, "
    "and check that it beats white noise.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
FAMILY_HELP = (
    "power_law, exp_decay, band_pass, two_band, data_matched, radial, time_varying, white, "
    "several with commas, auto for all but white (default), or your own as my.py:fn."
)


@app.command()
@flags.shared(flags.of_training, flags.of_bands, flags.of_place)
def search(
    context: Context,
    dataset: flags.Dataset,
    family: Annotated[str | None, Option(metavar="NAME", help=FAMILY_HELP)] = None,
    space: Annotated[
        Path | None, Option(metavar="FILE", help="Your edit of a file in search_spaces/.")
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="White noise counts. Raise it to extend.")] = None,
) -> None:
    """Find the best operator, and test it against white noise."""
    if head := cluster.head_for(context):
        cluster.forward(context, head)
    from freqdiff.tuning.search import Search

    _perform(context, Search(dataset, family, space, trials, job_options(context)), summary.of_search)


@app.command()
@flags.shared(flags.of_training, flags.of_bands, flags.of_place)
def compare(
    context: Context,
    dataset: flags.Dataset,
    operators: Annotated[
        list[str], Option("--operator", metavar="OPERATOR", help=f"Repeat it. {OPERATOR_FORMS}")
    ],
    seeds: Annotated[
        int | None, Option(metavar="N", help="Exactly this many fresh seeds. Default: until decided.")
    ] = None,
) -> None:
    """Test operators against white noise, or against the first, on fresh seeds."""
    if head := cluster.head_for(context):
        cluster.forward(context, head)
    from freqdiff.tuning.compare import Compare

    _perform(context, Compare(dataset, operators, seeds, job_options(context)), summary.of_comparison)


@app.command()
@flags.shared(flags.of_training, flags.of_bands, flags.of_place)
def train(
    context: Context,
    dataset: flags.Dataset,
    operator: Annotated[str, Option("--operator", metavar="OPERATOR", help=OPERATOR_FORMS)],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")],
) -> None:
    """Train a final model with any operator."""
    if head := cluster.head_for(context):
        cluster.forward(context, head, out)
    from freqdiff.tuning.final import Train

    _perform(context, Train(dataset, operator, out, job_options(context)), summary.of_training)


@app.command()
def sample(
    context: Context,
    model: Annotated[Path, Argument(metavar="MODEL", help="A folder that train wrote.")],
    count: Annotated[int, Option("-n", metavar="N", help="How many images.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the PNGs, or float TIFFs.")],
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same images.")] = 0,
    assignments: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Draw images from a model, with the noise it was trained on."""
    from freqdiff.tuning.sampling import save_samples

    save_samples(model, count, seed, typed_settings(context), out.expanduser())
    report(context.params, f"Wrote {count:,} images to {out}.", {"count": count, "out": str(out.absolute())})


@app.command()
@flags.shared(flags.of_bands)
def evaluate(
    context: Context,
    target: Annotated[
        Path, Argument(metavar="MODEL|IMAGES", help="A folder that train wrote, or any images.")
    ],
    dataset: flags.Dataset,
    preset: flags.Preset = None,
    seed: flags.Seed = None,
    assignments: flags.Set = None,
    settings_file: flags.SettingsFile = None,
    home: Annotated[Path | None, Option(hidden=True)] = None,
    local: flags.Local = False,
    data_dir: flags.DataDir = None,
    dry_run: flags.DryRun = False,
    as_json: flags.Json = False,
) -> None:
    """Score a model or images on the test split."""
    from freqdiff.remote.connection import refuse_download_beside_a_cluster
    from freqdiff.tuning.evaluation import Evaluate

    job = Evaluate(target, dataset, job_options(context))
    refuse_download_beside_a_cluster(job.request.source, local)
    _perform(context, job, summary.of_evaluation)


@app.command()
@flags.shared(flags.of_bands)
def inspect(
    context: Context,
    dataset: flags.Dataset,
    operator: Annotated[str | None, Option("--operator", metavar="OPERATOR", help=OPERATOR_FORMS)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for a figure and the JSON.")] = None,
    preset: flags.Preset = None,
    recipe: flags.Recipe = None,
    scheduler: flags.Scheduler = None,
    assignments: flags.Set = None,
    settings_file: flags.SettingsFile = None,
    home: flags.Home = None,
    local: flags.Local = False,
    data_dir: flags.DataDir = None,
    dry_run: flags.DryRun = False,
    as_json: flags.Json = False,
) -> None:
    """Look at the images' spectrum, and get bands to omit and operators to try. It trains nothing."""
    from freqdiff.remote.connection import refuse_download_beside_a_cluster
    from freqdiff.tuning.inspection import Inspect

    job = Inspect(dataset, operator, out, job_options(context))
    refuse_download_beside_a_cluster(job.request.source, local)
    _perform(context, job, summary.of_inspection)


@app.command()
@flags.shared(flags.of_training, flags.of_place)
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
    if head := cluster.head_for(context):
        cluster.forward(context, head, out)
    from freqdiff.experiments.reproduce import Reproduce

    job = Reproduce(experiment, dataset, seeds, corruptions or [], unscaled, out, job_options(context))
    _perform(context, job, summary.of_reproduction)


@app.command()
def fetch(
    context: Context,
    to: Annotated[Path, Option(metavar="DIR", help="The folder to copy across and pass as --data-dir.")],
    datasets: Annotated[
        list[str] | None, Option("--dataset", metavar="NAME", help="Repeat it for more.")
    ] = None,
    preset: Annotated[
        str, Option(metavar="NAME", help="quick fetches only the part that it uses.")
    ] = "standard",
    assignments: flags.Set = None,
    settings_file: flags.SettingsFile = None,
    dry_run: flags.DryRun = False,
    as_json: flags.Json = False,
) -> None:
    """Gather weights and data for a machine without a network."""
    from freqdiff.tuning.fetch import Fetch

    _perform(context, Fetch(to, datasets or [], preset, typed_settings(context)), summary.of_fetch)


@app.command()
@flags.shared(flags.of_place)
def export(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="A folder that train wrote.")] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Which search. Default: the latest.")
    ] = None,
    home: flags.Home = None,
    as_json: flags.Json = False,
) -> None:
    """Copy a finished search into a folder that opens anywhere, or write MODEL as a diffusers folder."""
    if model:
        from freqdiff.tuning.sampling import save_pipeline

        save_pipeline(model.expanduser(), out.expanduser())
        report(context.params, summary.of_pipeline(out), {"out": str(out.absolute())})
        return
    if head := cluster.head_for(context):
        cluster.export(context, head, out)
    from freqdiff.tracking.export import export_search
    from freqdiff.tracking.store import Store

    name = export_search(Store.of(home), name, out.expanduser())
    report(context.params, summary.of_export(name, out), {"name": name, "out": str(out.absolute())})


@app.command()
@flags.shared(flags.of_place)
def ui(
    context: Context,
    home: flags.Home = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="Default: 5000, or a free one.")
    ] = None,
) -> None:
    """Serve the MLflow UI on this machine, or through a tunnel from the head, and print the links to open."""
    if head := cluster.head_for(context):
        cluster.tunnel(context, head, port)
    from freqdiff.remote.jobs import end_with_connection
    from freqdiff.tracking.store import Store
    from freqdiff.tracking.ui import links, serving

    if context.params["relay"]:
        end_with_connection()
    store = Store.of(home)
    if store.is_server:
        print(summary.of_links(links(store, store.uri.rstrip("/"))))
        return
    with serving(store, port) as (server, found):
        print(summary.of_links(found), flush=True)
        console.print("Ctrl-C stops the server.")
        server.wait()
    raise FreqdiffError(f"the MLflow server stopped by itself: see {store.folder / 'ui.log'}.")


app.command()(cluster.stop)
app.command(hidden=True)(cluster.attach)


def _perform(context: Context, job: Any, summarise: Callable[[Any, dict[str, Any]], str]) -> None:
    from freqdiff.tuning.plan import announce

    announce(plan := job.plan())
    if context.params["dry_run"]:
        with redirect_stdout(sys.stderr):
            unchecked = job.dry_run()
        report(context.params, summary.of_dry_run(unchecked), {"plan": plan, "unchecked": unchecked})
        return
    with redirect_stdout(sys.stderr):
        result = job.run()
    report(context.params, summarise(result, context.params), result.as_json())
