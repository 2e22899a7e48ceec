"""The ledger: one search's own files, which are the truth that Optuna and MLflow are rebuilt from."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from freqdiff.errors import InputError
from freqdiff.files import atomically, read_stamped, stamp, write_json
from freqdiff.noise.operator import Operator
from freqdiff.settings.presets import flatten
from freqdiff.training.run import Report, Role, Run

LEDGER_FORMAT, RUN_FORMAT = ("search", 2), ("run", 2)
LEDGER_FILE = "search.json"


@dataclass
class Look:
    """One test on the test split. It spends its part of the error rate before any score of it is known."""

    challengers: list[str]
    seeds: int  # the highest of `stops` that has been begun
    holder: str | None = None  # the holder of `best` that the challenger also had to meet
    stops: list[int] = field(default_factory=list)  # the seed counts at which it may decide
    number: int = 1  # its place among all the tests of its registered model, or of its comparison


@dataclass
class Ledger:
    folder: Path
    identity: dict[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    choices: dict[str, dict[str, str]] = field(default_factory=dict)  # by the number of runs they rest on
    looks: list[Look] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(cls, folder: Path, identity: dict[str, Any]) -> Iterator[Self]:
        """Start or resume, as the only driver. The lock goes with the process, however that ends."""
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"{folder.name} is already running in another process: wait, or stop that one."
            ) from None
        with lock:
            ledger = cls.read(folder) if (folder / LEDGER_FILE).exists() else cls(folder, identity)
            ledger._refuse_changes(identity)
            ledger.save()
            yield ledger

    def of_role(self, role: Role) -> list[Run]:
        return sorted((run for run in self.runs.values() if run.role == role), key=lambda run: run.number)

    def operators(self) -> dict[str, Operator]:
        return {run.spec: run.operator for run in self.runs.values()}

    def samples(self, run: Run, step: int) -> Path:
        return self.folder / "samples" / f"{run.name}-step-{step}.png"

    def number_looks(self, tests: dict[str, int]) -> None:
        """Enter any new looks in `tests`, which numbers all those of a registered model, and follow it."""
        for index, look in enumerate(self.looks):
            next_free = 1 + max(tests.values(), default=0)
            look.number = tests.setdefault(f"{self.id[:8]}.{index}", max(look.number, next_free))

    def put(self, report: Report) -> None:
        """Starts and ends go to disk. What lies between is in the run's checkpoint."""
        run = report.run
        if report.samples_png:
            with atomically(self.samples(run, run.step)) as scratch:
                scratch.write_bytes(report.samples_png)
        if run.name not in self.runs or run.state != self.runs[run.name].state:
            self._write(f"runs/{run.name}.json", stamp(*RUN_FORMAT, asdict(run)))
        self.runs[run.name] = run

    def save(self) -> None:
        looks = [asdict(look) for look in self.looks]
        content = {"id": self.id, "identity": self.identity, "choices": self.choices, "looks": looks}
        self._write(LEDGER_FILE, stamp(*LEDGER_FORMAT, content))

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.folder / name, content)

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_stamped(folder / LEDGER_FILE, *LEDGER_FORMAT)
        looks = [Look(**look) for look in content.pop("looks")]
        runs = [Run(**read_stamped(path, *RUN_FORMAT)) for path in sorted(folder.glob("runs/[!.]*.json"))]
        return cls(folder, **content, looks=looks, runs={run.name: run for run in runs})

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
