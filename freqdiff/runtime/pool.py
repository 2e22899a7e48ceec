"""Runs trials through Ray Tune or in this process, and handles their crashes and working folders."""

import errno
import os
import socket
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import TYPE_CHECKING, Any, Literal, Self

from freqdiff.errors import FreqdiffError
from freqdiff.runtime.autoscaler import AutoscalerWatchdog
from freqdiff.runtime.cluster import joined, local_ray
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.ray_compat import HEAD
from freqdiff.system import environment
from freqdiff.terminal import console
from freqdiff.training.objective import ObjectiveTask
from freqdiff.training.records import Report, Run, WrittenFile

if TYPE_CHECKING:
    from freqdiff.runtime.searcher import RunSearcher


ON_HEAD = {HEAD: 0.001}  # Actors that must outlive any worker node ask for this resource.
TUNE_SWITCHES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Otherwise `fit` swallows Ctrl-C and returns as if it had finished.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # Tune's snapshots grow with the trials, and are never read.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


Listen = Callable[[Report], None]

OUT_OF_GPU_MEMORY = (
    "one trial alone does not fit in GPU memory: lower train.batch, data.size or network.widths."
)
# cuBLAS and cuDNN report a full card as plain RuntimeErrors.
GPU_MEMORY_SIGNS = "OutOfMemoryError: CUDA", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED"
LOST_PEER_SIGNS = "closed by peer", "reset by peer", "NCCL"


@dataclass(frozen=True)
class Crash:
    """An error in a trial, classified by what the driver can do about it."""

    message: str
    cause: Literal["gpu_memory", "disk", "lost", "other"]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
        message, library = shorten(f"{type(error).__name__}: {error}", 300) + notes, type(error).__module__
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls(message, "disk")
        if any(sign in message for sign in GPU_MEMORY_SIGNS):
            return cls(message, "gpu_memory")
        if library.startswith("ray.train") or any(sign in message for sign in LOST_PEER_SIGNS):
            return cls(message, "lost")
        compiling = library.startswith(("torch._dynamo", "torch._inductor"))
        hint = " (--set run.compile=false does without the compiler)" if compiling else ""
        return cls(message + hint, "other")


@dataclass(frozen=True)
class Workdir:
    """The folder that a trial runs in, so that relative paths mean what they do in the user's script."""

    folder: Path
    marker: str = ""  # a file that the driver creates, so that a node can tell whether it shares the folder

    @contextmanager
    def marked(self) -> Iterator[None]:
        """Keep the marker file in the driver's folder while the trials run."""
        with suppress(OSError):  # If the folder is read-only, no trial can write there either.
            (self.folder / self.marker).write_bytes(b"")
        try:
            yield
        finally:
            with suppress(OSError):
                (self.folder / self.marker).unlink()

    @contextmanager
    def entered(self, send: Callable[[WrittenFile], None]) -> Iterator[None]:
        """Enter the folder on a worker. If it is not shared, `send` new files, as the node may shut down."""
        folder = self.folder
        if not folder.is_dir():
            folder = Path(tempfile.gettempdir(), self.marker.lstrip(".") or ".")
            folder.mkdir(exist_ok=True)
        os.chdir(folder)
        if not self.marker or (folder / self.marker).exists():
            yield
            return
        # In a home folder, hidden folders hold caches and environments that other programs write to.
        hidden = set(folder.glob(".*/"))
        before = _versions(folder, hidden)
        try:
            yield
        finally:
            for path, _ in _versions(folder, hidden).items() - before.items():
                with suppress(FileNotFoundError):  # Another trial may have deleted its scratch file.
                    send(WrittenFile(Path(socket.gethostname(), path.relative_to(folder)), path.read_bytes()))


class Pool(ExitStack):
    def __init__(self, placement: Placement, uses_train: bool, folder: Path) -> None:
        super().__init__()
        self.placement, self.uses_train, self.log = placement, uses_train, folder / "ray.log"
        self.scratch, self.workdir = "", Workdir(Path.cwd())

    def run(self, task: Any, runs: Iterator[Run], listen: Listen) -> None:
        """Call `task.trial` on each of `runs` in a worker, and pass every report to `listen`."""
        self._start()
        import ray

        mailbox = self._mailbox  # Creating the mailbox first lets its process start while Tune is imported.
        from freqdiff.runtime.searcher import RunSearcher

        searcher = RunSearcher(runs, listen, mailbox)
        shared = ray.put(task)
        if self.placement.address and isinstance(task, ObjectiveTask) and not self.workdir.marker:
            self.workdir = Workdir(self.workdir.folder, f".freqdiff-{uuid.uuid4().hex}")
            self.enter_context(self.workdir.marked())
        self._tune(shared, searcher)
        while searcher.out_of_gpu_memory:
            if not (fewer := self.placement.trials_per_gpu - 1):
                raise FreqdiffError(OUT_OF_GPU_MEMORY)
            console.print(f"Out of GPU memory. Going on with run.trials_per_gpu={fewer}.")
            self.placement, searcher.out_of_gpu_memory = self.placement.changed(trials_per_gpu=fewer), False
            self._tune(shared, searcher)

    def call(self, function: Callable[[], Any]) -> Any:
        """Return `function()`. On a cluster a worker computes it, because the head has no GPU."""
        if not self.placement.address:
            return function()
        self._start()
        import ray

        needs, watchdog = self.placement.resources, self._watchdog()
        remote = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU"), max_calls=1)(_call_in)
        result = remote.remote(Workdir(self.workdir.folder), ray.put(function))
        while not ray.wait([result], timeout=1)[0]:
            watchdog()
        return ray.get(result)

    @cached_property
    def _mailbox(self) -> Any:
        from ray.util.queue import Queue

        mailbox = Queue(actor_options={"num_cpus": 0, "resources": ON_HEAD})
        if self.placement.address:  # A cluster outlives this pool, and would keep the actor alive.
            self.callback(mailbox.shutdown, force=True)
        return mailbox

    def _start(self) -> None:
        if not self.scratch:
            self.scratch = self.enter_context(
                TemporaryDirectory(prefix="freqdiff-", ignore_cleanup_errors=True)
            )
            if self.placement.address:
                self.enter_context(joined(self.placement.address, self.log))
            else:
                self.enter_context(
                    local_ray(self.placement.hosts[0], self.placement.threads, self.uses_train, self.log)
                )

    def _watchdog(self) -> Callable[[], None]:
        if not self.placement.address:
            return lambda: None
        return AutoscalerWatchdog(self.placement).check

    def _tune(self, task: Any, searcher: "RunSearcher") -> None:
        from ray import tune

        from freqdiff.runtime.searcher import Ticker
        from freqdiff.runtime.worker import Launch, tune_trial

        placement = self.placement
        launch = Launch(
            task=task,
            mailbox=searcher.mailbox,
            uses_train=self.uses_train,
            workers=placement.settings.workers,
            resources=placement.resources,
            scratch=self.scratch,
            on_cluster=bool(placement.address),
            workdir=self.workdir,
        )
        # Under Train the Tune function only waits. Reserving a CPU for it could deadlock its workers.
        resources = tune.PlacementGroupFactory([ON_HEAD if self.uses_train else placement.resources])
        trainable = tune.with_resources(partial(tune_trial, launch=launch), resources)
        config = tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=placement.slots,
            reuse_actors=not self.uses_train,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        with (
            environment(TUNE_SWITCHES),
            warnings.catch_warnings(action="ignore"),
        ):
            callbacks = [Ticker(searcher.collect_progress), Ticker(self._watchdog())]
            run_config = tune.RunConfig(uuid.uuid4().hex[:8], self.scratch, verbose=0, callbacks=callbacks)
            try:
                tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
            except Exception as error:
                raise _own_cause(error) from None


def run_here(task: Any, runs: Iterator[Run], listen: Listen) -> None:
    """Do what `Pool.run` does, but in this process. One model on one worker gains nothing from Ray."""
    for run in runs:
        listen(Report(run))
        try:
            for report in task.trial(run):
                listen(report)
        except RuntimeError as error:  # torch raises its failures as RuntimeError.
            crash = Crash.of(error)
            raise FreqdiffError(
                OUT_OF_GPU_MEMORY if crash.cause == "gpu_memory" else crash.message
            ) from error


def _call_in(workdir: Workdir, function: Callable[[], Any]) -> Any:
    with workdir.entered(send=lambda file: None):
        return function()


def _own_cause(error: BaseException) -> BaseException:
    """Return the FreqdiffError or OSError that Tune has wrapped in `error`, or else `error` itself."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FreqdiffError | OSError):
            return cause
        cause = cause.__context__
    return error


def _versions(folder: Path, skipped: set[Path]) -> dict[Path, tuple[int, int]]:
    versions = {}
    for path in (p for top in set(folder.iterdir()) - skipped for p in [top, *top.rglob("*")]):
        with suppress(OSError):
            if path.is_file():
                versions[path] = (status := path.stat()).st_mtime_ns, status.st_size
    return versions
