"""The ledger: a job's own files, from which the Optuna study and the MLflow record are rebuilt."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from PIL import Image

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import atomically, read_stamped, stamp, write_json
from freqdiff.noise.operator import Operator, Size
from freqdiff.settings.presets import flatten
from freqdiff.terminal import console
from freqdiff.training.objective import SCORE
from freqdiff.training.records import WHITE, Report, Role, Run, WrittenFile

LEDGER_FORMAT, RUN_FORMAT = ("search", 4), ("run", 2)
LEDGER_FILE = "search.json"
NOTE_TAG, ERROR_TAG = "mlflow.note.content", "error"  # among the tags of a `Summary`


@dataclass
class Look:
    """A significance test on the test split. Its share of the error rate is spent before it has scores."""

    challengers: list[str]
    seeds: int  # the highest of `stops` that has been begun
    holder: str | None = None  # the spec of the incumbent (`best`), if the challenger also had to meet it
    stops: list[int] = field(default_factory=list)  # the seed counts at which it may decide
    number: int = 1  # its place among all the tests of its registered model, or of its comparison
    baseline: str = WHITE  # the spec of a search's baseline, which more trials may tune further

    def as_settings(self) -> dict[str, int | None]:
        """Return the settings under which confirmation would run this look's seeds."""
        if len(self.stops) == 1:
            return {"confirm.seeds": self.seeds}
        return {"confirm.seeds": None, "confirm.max_seeds": self.stops[-1]}


@dataclass(frozen=True)
class Proposal:
    """A trial as it was proposed, so that one whose file is lost can be run again as the same trial."""

    role: Role
    number: int
    group: str
    values: dict[str, float]
    seed: int

    @property
    def name(self) -> str:
        return f"{self.role}-{self.number:03}"


@dataclass
class Summary:
    """What the parent run shows of a job's result, and of the error that last ended it."""

    edition: str = ""  # a digest that changes whenever the result does
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    report_bytes: dict[str, int] = field(default_factory=dict)  # each report file's size, by its name


@dataclass
class Ledger:
    folder: Path
    identity: dict[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # These are the specs that the search chose, keyed by how many runs each choice rests on.
    choices: dict[str, dict[str, str]] = field(default_factory=dict)
    looks: list[Look] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)
    proposals: list[Proposal] = field(default_factory=list)
    measured: dict[str, str] = field(default_factory=dict)  # how each split's scores are measured
    summary: Summary = field(default_factory=Summary)
    seconds_spent: float = 0.0  # under a time budget
    fitted: dict[str, dict[str, int]] = field(default_factory=dict)  # the counts that fit, by budget

    @classmethod
    @contextmanager
    def open(cls, folder: Path, identity: dict[str, Any]) -> Iterator[Self]:
        """Start or resume a ledger, and lock out other drivers. The lock is freed if the process dies."""
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            ledger = cls._found(folder, identity)
            ledger.save()
            yield ledger

    @staticmethod
    def is_locked(folder: Path) -> bool:
        """Return whether a process on this machine is running the job in `folder`, or copying into it."""
        try:
            with _lock(folder):
                return False
        except InputError:
            return True
        except OSError:  # No job can run in a folder that may only be read.
            return False

    def checked(self) -> Self:
        """Return the ledger as `open` would find it, or raise its error, without starting the job."""
        if not self.folder.exists():
            return self
        with _lock(self.folder):
            return self._found(self.folder, self.identity)

    @property
    def subject(self) -> str:
        return self.identity["data"]["name"]

    @property
    def is_search(self) -> bool:
        return "space" in self.identity

    @property
    def metric(self) -> str:
        return self.identity.get("eval", {}).get(
            "objective", SCORE if "objective" in self.identity else "fid"
        )

    @property
    def settled(self) -> int:
        """Return how many runs have ended for good."""
        return sum(run.settled for run in self.runs.values())

    @property
    def report(self) -> Path:
        return self.folder / "report"

    def damaged_report_files(self) -> list[Path]:
        files = {self.report / name: size for name, size in self.summary.report_bytes.items()}
        return [path for path, size in files.items() if not path.exists() or path.stat().st_size < size]

    def of_role(self, role: Role) -> list[Run]:
        runs = self.runs.copy().values()  # The mirror's thread reads them while the job adds to them.
        return sorted((run for run in runs if run.role == role), key=lambda run: run.number)

    def ranked(self) -> list[Run]:
        """Return the complete trials, or the complete runs of a job that has no trials, best first."""
        scores = {
            run.name: run.final(self.metric) for run in self.of_role("trial") or self.runs.copy().values()
        }
        ranks = sorted((score, name) for name, score in scores.items() if score is not None)
        return [self.runs[name] for _, name in ranks]

    def fitted_to(self, budget: float) -> dict[str, int]:
        """Return the settings, by their dotted names, that a budget of this many seconds has fixed."""
        return self.fitted.get(f"{budget:g}", {})

    def operators(self) -> dict[str, Operator]:
        return {run.spec: run.operator for run in self.runs.values()}

    def samples(self, run: Run, step: int) -> Path | None:
        """Return the path of a run's sample grid, or None if it is lost or damaged. No score needs it."""
        with suppress(OSError, SyntaxError), Image.open(path := self._samples_file(run, step)) as picture:
            picture.verify()
            return path
        return None

    def number_looks(self, tests: dict[str, int]) -> None:
        """Number the looks as in `tests`, a registered model's list of all its looks, adding any new."""
        for index, look in enumerate(self.looks):
            next_free = 1 + max(tests.values(), default=0)
            look.number = tests.setdefault(f"{self.id[:8]}.{index}", max(look.number, next_free))

    def put(self, report: Report) -> None:
        """Record a report. A run is saved when it starts or ends, and its checkpoint covers the rest."""
        run = report.run
        if report.samples_png:
            with atomically(self._samples_file(run, run.step)) as scratch:
                scratch.write_bytes(report.samples_png)
        if run.name not in self.runs or run.state != self.runs[run.name].state:
            self._write(f"runs/{run.name}.json", stamp(*RUN_FORMAT, run.as_stored()))
        if report.file:
            self._keep(report.file)
        self.runs[run.name] = run

    def save(self) -> None:
        plain = "id", "identity", "choices", "measured", "seconds_spent", "fitted"
        content = {name: getattr(self, name) for name in plain}
        content |= {name: list(map(vars, getattr(self, name))) for name in ("looks", "proposals")}
        self._write(LEDGER_FILE, stamp(*LEDGER_FORMAT, content | {"summary": vars(self.summary)}))

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_stamped(folder / LEDGER_FILE, *LEDGER_FORMAT)
        content["looks"] = [Look(**look) for look in content["looks"]]
        content["proposals"] = [Proposal(**proposal) for proposal in content.get("proposals", [])]
        content["summary"] = Summary(**content.get("summary", {}))
        runs = map(_read_run, sorted(folder.glob("runs/[!.]*.json")))
        return cls(folder, **content, runs={run.name: run for run in runs})

    @classmethod
    def _found(cls, folder: Path, identity: dict[str, Any]) -> Self:
        if (folder / LEDGER_FILE).exists():
            (ledger := cls.read(folder))._refuse_changes(identity)
            return ledger
        if any(folder.glob("runs/*.json")):
            raise FreqdiffError(
                f"{folder / LEDGER_FILE} is missing, and its runs mean nothing without it: "
                f"put it back, or move {folder.name} away to start again."
            )
        return cls(folder, identity)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.folder / name, content)

    def _samples_file(self, run: Run, step: int) -> Path:
        return self.folder / "samples" / f"{run.name}-step-{step}.png"

    def _keep(self, file: WrittenFile) -> None:
        if not (node := self.folder / "files" / file.path.parts[0]).exists():
            console.print(f"Your objective writes files on {node.name}. They are kept in {node}.")
        with atomically(self.folder / "files" / file.path) as scratch:
            scratch.write_bytes(file.content)

    def _refuse_changes(self, identity: dict[str, Any]) -> None:
        before, now = flatten(self.identity), flatten(identity)
        if before.get("method") != now.get("method"):
            raise InputError(
                f"{self.folder.name} was begun by a release whose scores cannot be compared with this one's: "
                "choose another --name. Its report and record stay as they are."
            )
        for key in {**before, **now}:
            if before.get(key) != now.get(key):
                change = f"{key} was {before.get(key)}, and is now {now.get(key)}"
                change = "its images have changed" if key == "data.fingerprint" else change
                raise InputError(f"{self.folder.name} cannot go on, since {change}: choose another --name.")


def size_in(identity: dict[str, Any]) -> Size | None:
    """Return the images' size, or None if a user's own objective did not declare one."""
    sides = identity["data"].get("shape") or identity.get("size")
    return (sides[-2], sides[-1]) if sides else None


def _lock(folder: Path) -> Any:
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{folder.name} is already running in another process: wait, or stop that one."
        ) from None


def _read_run(path: Path) -> Run:
    try:
        return Run.from_stored(read_stamped(path, *RUN_FORMAT))
    except InputError as error:
        raise InputError(f"{error} If it is damaged, delete it, and that run is trained again.") from None
