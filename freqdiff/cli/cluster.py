"""The commands' other half: what they do when a cluster is up. Each forwarding function ends the command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Context, Exit

from freqdiff.cli import flags, summary
from freqdiff.progress import console

if TYPE_CHECKING:
    from freqdiff.remote.connection import Head
    from freqdiff.remote.forward import Outcome


def head_for(context: Context) -> Head | None:
    from freqdiff.remote.connection import find_head

    if head := find_head(context.params["cluster"], context.params["local"]):
        head.check()
        console.print(f"Using cluster {head.cluster} ({head.login}). --local uses this machine instead.")
    return head


def forward(context: Context, head: Head, out: Path | None = None) -> NoReturn:
    from freqdiff.remote.forward import run_job

    given = flags.as_typed(context, "out", "as_json")
    _end(context, run_job(head, str(context.command.name), given, out and out.expanduser()))


def export(context: Context, head: Head, out: Path) -> NoReturn:
    from freqdiff.remote.forward import bring_export

    outcome = bring_export(head, flags.as_typed(context, "out", "as_json"), out.expanduser())
    if not outcome.status:
        text = summary.of_export(outcome.content["name"], out)
        summary.report(context.params, text, outcome.content | {"out": str(out.absolute())})
    raise Exit(outcome.status)


def tunnel(context: Context, head: Head, port: int | None) -> NoReturn:
    from freqdiff.remote.forward import serve_ui

    raise Exit(serve_ui(head, flags.as_typed(context, "port"), port))


@flags.shared(flags.of_place)
def stop(
    context: Context,
    job: Annotated[str | None, Argument(metavar="[JOB]", help="Needed only if several are running.")] = None,
) -> None:
    """Stop a search, comparison or training that runs on the cluster."""
    from freqdiff.remote import jobs
    from freqdiff.remote.forward import stop_job

    if head := head_for(context):
        _end(context, stop_job(head, job))
    summary.report(context.params, jobs.stop(job), {})


def attach(job: str, fingerprint: str, words: list[str]) -> None:
    """On the head: what `forward` runs."""
    from freqdiff.remote import jobs
    from freqdiff.remote.inputs import code_fingerprint

    if fingerprint != code_fingerprint():
        console.print("note: the cluster's copy of freqdiff differs from yours. `ray up` again to update it.")
    raise Exit(jobs.attach(job, [*jobs.FREQDIFF, *words]))


def _end(context: Context, outcome: Outcome) -> NoReturn:
    if not outcome.status:
        summary.report(context.params, outcome.text, outcome.content)
    raise Exit(outcome.status)
