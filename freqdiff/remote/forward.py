"""Forwarding a command from the user's machine to the head, with its input and output files."""

import json
import os
import random
import shlex
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from freqdiff.commands.overview import sheets_folder
from freqdiff.data.sources.catalog import NAMED_SETS
from freqdiff.errors import FreqdiffError
from freqdiff.files import digest, folder_atomically, require_empty
from freqdiff.remote.connection import CHECKOUT, SSH_FAILED, Head
from freqdiff.remote.jobs import FOLDER, FREQDIFF
from freqdiff.remote.record import Record
from freqdiff.settings.options import OPTIONS, spelling_of
from freqdiff.terminal import console
from freqdiff.tracking.copies import copy_folder
from freqdiff.tracking.store import COPY_VARIABLE
from freqdiff.tracking.ui import HOST, free_port
from freqdiff.training.model import MODEL_FILE
from freqdiff.user_code import FUNCTION, names_a_file

# These are (flag, value) pairs. A switch has no value, and a positional argument has no flag.
Flags = Sequence[tuple[str | None, str | None]]
UNCLAIMED_PORTS = range(20_000, 30_000)  # above Ray's worker ports, and below the kernel's ephemeral ports

COPIED = {spelling_of(name): flag.copied for name, flag in OPTIONS.items() if flag.copied}
OPERATOR_FLAGS = "--operator", "--baseline"
COPIED |= {"--dataset": "by place", "--out": "by place"}
COPIED |= dict.fromkeys(["--space", *OPERATOR_FLAGS], "by content")
FUNCTION_FLAGS = "--family", "--network", "--set", *OPERATOR_FLAGS


@dataclass(frozen=True)
class Outcome:
    """The result of a command on the head. A failed one has no text, having printed its error on stderr."""

    status: int
    text: str = ""
    content: dict[str, Any] = field(default_factory=dict)


def run_job(head: Head, command: str, flags: Flags, out: Path | None, storage: str | None = None) -> Outcome:
    """Start a job on the head, or attach if the same command already did. Copy its output to `out`."""
    # As in a local run, `train` checks a model that is already there, and prints its scores.
    has_model = bool(out and command == "train" and (out / MODEL_FILE).is_file())
    if out and not has_model:
        require_empty(out)
    record, is_dry = _record(head, flags), "--dry-run" in dict(flags)
    record.require_room()
    record.send(with_models=command == "train" and not has_model)
    flags, local_paths = _send_inputs(head, [*flags, ("--out", str(out))] if has_model else flags)
    # Any other command's output is its report, which comes home with the record.
    model = out if command == "train" and not has_model else None
    same_anywhere = [pair for pair in flags if pair[0] != "--cluster"]
    job = digest(command, same_anywhere, model and str(model.resolve()))[:8]
    if model:
        local_paths[made := f"{FOLDER}/{job}/model"] = model
        flags = [*flags, ("--out", made)]
    console.print(f"Job {job} runs on the head. Ctrl-C only detaches; `freqdiff stop {job}` stops it.")
    carries_on = f"Job {job} carries on without this machine, and the same command attaches again."
    if not is_dry:
        console.print(f"Its record is copied to {record.home.absolute()} while you are attached.")
        console.print(unattended := _where_later_work_is(storage))
        carries_on += f" {unattended}"
    try:
        with nullcontext() if is_dry else record.following():
            done = head.run(*_for(record), "attach", job, code_fingerprint(), "--", command, *_words(flags))
    except BaseException:
        console.print(carries_on)
        raise
    if done.returncode == SSH_FAILED:
        raise FreqdiffError(f"lost the connection to cluster {head.cluster}. {carries_on}")
    outcome = _outcome(head, done, local_paths)
    if outcome.status or is_dry:
        return _with_local_sheet(head, outcome)
    if model:
        _bring(head, made, model)
    return _with_local_files(record, outcome, out)


def bring_export(head: Head, flags: Flags, out: Path) -> Outcome:
    require_empty(out)
    (record := _record(head, flags)).send()
    made = f"{FOLDER}/export-{uuid.uuid4().hex}"
    outcome = _outcome(head, head.run(*FREQDIFF, "export", *_words([*flags, ("--out", made)])), {})
    if not outcome.status:
        _bring(head, made, out)
        head.run("rm", "-r", made)
        record.fetch()
    return outcome


def stop_job(head: Head, flags: Flags) -> Outcome:
    outcome = _outcome(head, head.run(*FREQDIFF, "stop", *_words(flags)), {})
    if not outcome.status:
        (record := Record(head, outcome.content.pop("home", None))).fetch()
        record.describe()
    return outcome


def serve_ui(head: Head, flags: Flags, port: int | None) -> int:
    """Serve the UI on the head's loopback for as long as the SSH tunnel lasts. Return the exit status."""
    here, there = free_port(port), random.choice(UNCLAIMED_PORTS)
    (record := _record(head, flags)).send()
    record.fetch()  # The pages tell the user to load operators from this copy.
    words = [*_for(record), "ui", *_words([*flags, ("--port", str(there))])]
    command = head.command(words, ["-L", f"{HOST}:{here}:{HOST}:{there}"])
    with (
        record.following(),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ssh,
    ):
        for line in ssh.stdout or []:
            print(line.replace(f"{HOST}:{there}/", f"{HOST}:{here}/"), end="", flush=True)
    return _status(head, ssh.returncode)


def _record(head: Head, flags: Flags) -> Record:
    return Record(head, dict(flags).get("--home"))


def _for(record: Record) -> list[str]:
    """Return freqdiff on the head, told to name this machine's copy in the text that loads an operator."""
    return ["env", f"{COPY_VARIABLE}={record.home.absolute()}", *FREQDIFF]


def _where_later_work_is(storage: str | None) -> str:
    if storage:
        return f"While you are detached, its work is also kept under {storage}."
    return (
        "Work that it finishes while you are detached exists only on the head, and `ray down` destroys it: "
        "attach again first, or start jobs with --storage."
    )


def _send_inputs(head: Head, flags: Flags) -> tuple[Flags, dict[str, Path]]:
    """Copy local inputs to the head. Return the rewritten flags, and the local path of each copy."""
    moved, local_paths = [], {}
    for flag, value in flags:
        if flag and value is not None and (found := Input.named_by(flag, value)):
            console.print(f"Copying {value} to the head.")
            head.send([found.source], found.folder)
            local_paths[found.on_head], value = Path(value), found.on_head
        moved.append((flag, value))
    return moved, local_paths


def _words(flags: Flags) -> list[str]:
    """Return a forwarded command's words. Arguments follow `--`, so that none is taken for a flag."""
    options = [flag if value is None else f"{flag}={value}" for flag, value in flags if flag]
    arguments = [str(value) for flag, value in flags if not flag]
    return [*options, "--relay", *(["--", *arguments] if arguments else [])]


def _outcome(head: Head, done: subprocess.CompletedProcess[str], local_paths: dict[str, Path]) -> Outcome:
    if status := _status(head, done.returncode):
        return Outcome(status)
    report = json.loads(done.stdout.splitlines()[-1])
    text = report["text"]
    for there, here in local_paths.items():  # The suggested next commands must work on this machine.
        text = text.replace(shlex.quote(there), shlex.quote(str(here)))
    return Outcome(0, text, report["content"])


def _status(head: Head, status: int) -> int:
    if status == SSH_FAILED:
        raise FreqdiffError(f"lost the connection to cluster {head.cluster}: run this again.")
    return status


def _with_local_files(record: Record, outcome: Outcome, out: Path | None) -> Outcome:
    """Rewrite the result's paths to point at this machine's copy of its report, which is `out` if given."""
    if not (named := outcome.content.get("report") or next(iter(outcome.content.get("files", [])), None)):
        return outcome
    there = PurePosixPath(named).parent
    if record.fault or there.parent.name not in record.places:
        raise FreqdiffError(
            "the job has finished, but its report did not reach this machine: run this again."
        )
    here = record.places[there.parent.name].absolute() / there.name
    if out:
        copy_folder(here, out)
        here = out.absolute()
    content = json.dumps(outcome.content).replace(json.dumps(str(there))[:-1], json.dumps(str(here))[:-1])
    return Outcome(0, outcome.text.replace(str(there), str(here)), json.loads(content))


def _with_local_sheet(head: Head, outcome: Outcome) -> Outcome:
    """Copy a dry run's contact sheet into this machine's cache, and name the copy."""
    if not (named := outcome.content.get("contact_sheet")):
        return outcome
    there = PurePosixPath(named)
    here = sheets_folder() / digest(head.cluster, named)[:16] / there.name
    here.parent.mkdir(parents=True, exist_ok=True)
    head.bring(str(there.parent), here.parent)
    return Outcome(0, outcome.text.replace(named, str(here)), outcome.content | {"contact_sheet": str(here)})


def _bring(head: Head, folder: str, out: Path) -> None:
    with folder_atomically(out) as draft:
        head.bring(folder, draft)


@dataclass(frozen=True)
class Input:
    source: Path
    folder: str
    around: tuple[str, str] = ("", "")  # the text of the flag's value before and after the path

    @classmethod
    def named_by(cls, flag: str, value: str) -> Self | None:
        """Return the local input that a flag names, or None for a name or path that the head must find."""
        if flag in FUNCTION_FLAGS and names_a_file(value):
            key, _, named = value.partition("=") if flag == "--set" else ("", "", value)
            file = (parts := FUNCTION.match(named)) and cls.named_by("--space", parts["file"])
            return (
                replace(file, around=(key and f"{key}=", named[parts.end("file") :]))
                if parts and file
                else None
            )
        if flag not in COPIED or (flag == "--dataset" and value in NAMED_SETS):
            return None
        if not value or not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (any text is safe)
            return None
        source = Path(os.path.abspath(Path(value).expanduser()))  # noqa: PTH100 (a link keeps its name)
        if flag in OPERATOR_FLAGS:
            from freqdiff.noise.families import FAMILIES
            from freqdiff.noise.serialization import OPERATOR_FILE

            if value in FAMILIES:
                return None
            source = source / OPERATOR_FILE if source.is_dir() else source
        # Large inputs are keyed by path, so only changes are copied. Others are keyed by content, so that
        # an edit makes a new job.
        by_place = COPIED[flag] == "by place" or not source.is_file()
        identity = str(source) if by_place else source.read_bytes().hex()
        return cls(source, f"{FOLDER}/inputs/{digest(identity)[:12]}")

    @property
    def on_head(self) -> str:
        return f"{self.folder}/{self.source.name}".join(self.around)


def code_fingerprint() -> str:
    """Return a digest of the code that `ray up` ships, to tell when the head's copy is out of date."""
    files = [*CHECKOUT.glob("freqdiff/**/*.py"), *CHECKOUT.glob("search_spaces/*.yaml")]
    return digest({str(path.relative_to(CHECKOUT)): path.read_bytes().hex() for path in files})[:12]
