"""Runs trials through Ray Tune. Ray starts only when there is something to run."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from freqdiff.errors import FreqdiffError
from freqdiff.progress import console
from freqdiff.runtime.cluster import HEAD, joined
from freqdiff.runtime.crash import OUT_OF_GPU_MEMORY, Crash
from freqdiff.runtime.local import local_ray
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.workdir import Workdir
from freqdiff.training.objective import ObjectiveTask
from freqdiff.training.run import Report, Run

if TYPE_CHECKING:
    from freqdiff.runtime.feed import Feed

ON_HEAD = {HEAD: 0.001}  # what must outlive any worker node
TUNE_SWITCHES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # or `fit` swallows Ctrl-C and returns as if all were done
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # its snapshots grow with the trials, and we never read them
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


Listen = Callable[[Report], None]


class Pool(ExitStack):
    def __init__(self, placement: Placement, uses_train: bool, folder: Path) -> None:
        super().__init__()
        self.placement, self.uses_train, self.log = placement, uses_train, folder / "ray.log"
        self.scratch, self.workdir = "", Workdir(Path.cwd())

    def run(self, task: Any, runs: Iterator[Run], listen: Listen) -> None:
        """Give each of `runs` to `task.trial` in a worker, and all that it reports to `listen`."""
        self._start()
        import ray

        mailbox = self._mailbox  # whose process starts while Tune is imported
        from freqdiff.runtime.feed import Feed

        feed = Feed(runs, listen, mailbox)
        shared = ray.put(task)
        if self.placement.address and isinstance(task, ObjectiveTask) and not self.workdir.marker:
            self.workdir = Workdir(self.workdir.folder, f".freqdiff-{uuid.uuid4().hex}")
            self.enter_context(self.workdir.marked())
        self._tune(shared, feed)
        while feed.out_of_gpu_memory:
            if not (fewer := self.placement.trials_per_gpu - 1):
                raise FreqdiffError(OUT_OF_GPU_MEMORY)
            console.print(f"Out of GPU memory. Going on with run.trials_per_gpu={fewer}.")
            self.placement, feed.out_of_gpu_memory = self.placement.changed(trials_per_gpu=fewer), False
            self._tune(shared, feed)

    def call(self, function: Callable[[], Any]) -> Any:
        """On a cluster, by a worker: a head has no GPU."""
        if not self.placement.address:
            return function()
        self._start()
        import ray

        needs, vigil = self.placement.resources, self._vigil()
        remote = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU"), max_calls=1)(_call_in)
        result = remote.remote(Workdir(self.workdir.folder), ray.put(function))
        while not ray.wait([result], timeout=1)[0]:
            vigil()
        return ray.get(result)

    @cached_property
    def _mailbox(self) -> Any:
        from ray.util.queue import Queue

        mailbox = Queue(actor_options={"num_cpus": 0, "resources": ON_HEAD})
        if self.placement.address:  # a user's own Ray outlives us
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
                self.enter_context(local_ray(self.placement, self.uses_train, self.log))

    def _vigil(self) -> Callable[[], None]:
        if not self.placement.address:
            return lambda: None
        from freqdiff.runtime.waiting import Vigil

        return Vigil(self.placement).check

    def _tune(self, task: Any, feed: "Feed") -> None:
        from ray import tune

        from freqdiff.runtime.feed import Ticker
        from freqdiff.runtime.worker import Launch, tune_trial

        placement = self.placement
        launch = Launch(
            task=task,
            mailbox=feed.mailbox,
            uses_train=self.uses_train,
            workers=placement.settings.workers,
            resources=placement.resources,
            scratch=self.scratch,
            on_cluster=bool(placement.address),
            workdir=self.workdir,
        )
        # Under Train the Tune function only waits. A CPU of its own could deadlock it with its workers.
        resources = tune.PlacementGroupFactory([ON_HEAD if self.uses_train else placement.resources])
        trainable = tune.with_resources(partial(tune_trial, launch=launch), resources)
        config = tune.TuneConfig(
            search_alg=feed,
            num_samples=-1,
            max_concurrent_trials=placement.slots,
            reuse_actors=not self.uses_train,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        with (
            patch.dict(os.environ, TUNE_SWITCHES),
            warnings.catch_warnings(action="ignore"),
        ):
            callbacks = [Ticker(feed.collect_progress), Ticker(self._vigil())]
            run_config = tune.RunConfig(uuid.uuid4().hex[:8], self.scratch, verbose=0, callbacks=callbacks)
            try:
                tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
            except Exception as error:
                raise _own_cause(error) from None


def run_here(task: Any, runs: Iterator[Run], listen: Listen) -> None:
    """`Pool.run` in this process, for one model on one worker, which gains nothing from Ray."""
    for run in runs:
        listen(Report(run))
        try:
            for report in task.trial(run):
                listen(report)
        except RuntimeError as error:  # torch's
            crash = Crash.of(error)
            raise FreqdiffError(
                OUT_OF_GPU_MEMORY if crash.cause == "gpu_memory" else crash.message
            ) from error


def _call_in(workdir: Workdir, function: Callable[[], Any]) -> Any:
    with workdir.entered(send=lambda file: None):
        return function()


def _own_cause(error: BaseException) -> BaseException:
    """Tune wraps what the driver's own code raises inside it."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FreqdiffError | OSError):
            return cause
        cause = cause.__context__
    return error
