"""Runs trials through Ray Tune. Ray starts only when there is something to run."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from freqdiff.errors import FreqdiffError
from freqdiff.progress import console
from freqdiff.runtime.local import local_ray
from freqdiff.runtime.placement import Placement
from freqdiff.training.run import Report, Run

if TYPE_CHECKING:
    from freqdiff.runtime.feed import Feed

OUT_OF_GPU_MEMORY = (
    "one trial alone does not fit in GPU memory: lower train.batch, data.size or network.widths."
)
TUNE_SWITCHES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # or `fit` swallows Ctrl-C and returns as if all were done
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # its snapshots grow with the trials, and we never read them
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Pool(ExitStack):
    def __init__(self, placement: Placement, launcher: str, folder: Path) -> None:
        super().__init__()
        self.placement, self.launcher, self.folder = placement, launcher, folder
        self.scratch: Path | None = None

    def run(self, task: Any, runs: Iterator[Run], listen: Callable[[Report], None]) -> None:
        """Give each of `runs` to `task.trial` in a worker, and all that it reports to `listen`."""
        if self.scratch is None:
            self.scratch = self.enter_context(local_ray(self.placement, self.launcher, self.folder))
        import ray
        from ray.util.queue import Queue

        from freqdiff.runtime.feed import Feed

        feed = Feed(runs, listen, Queue(actor_options={"num_cpus": 0}))
        shared = ray.put(task)
        self._tune(shared, feed)
        while feed.out_of_gpu_memory:
            if not (roomier := self.placement.with_fewer_trials_per_gpu()):
                raise FreqdiffError(OUT_OF_GPU_MEMORY)
            console.print(f"Out of GPU memory. Going on with run.trials_per_gpu={roomier.trials_per_gpu}.")
            self.placement, feed.out_of_gpu_memory = roomier, False
            self._tune(shared, feed)
        feed.mailbox.shutdown(force=True)

    def _tune(self, task: Any, feed: "Feed") -> None:
        from ray import tune

        from freqdiff.runtime.feed import Ticker
        from freqdiff.runtime.worker import Launch, tune_trial

        inline = self.launcher == "inline"
        launch = Launch(task, feed.mailbox, self.launcher, self.placement.resources, str(self.scratch))
        resources = self.placement.resources if inline else {"CPU": 0.01}
        config = tune.TuneConfig(
            search_alg=feed,
            num_samples=-1,
            max_concurrent_trials=self.placement.slots,
            reuse_actors=inline,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        with (
            patch.dict(os.environ, TUNE_SWITCHES),
            (self.folder / "ray.log").open("a") as log,
            redirect_stdout(log),
            warnings.catch_warnings(action="ignore"),
        ):
            callbacks = [Ticker(feed.collect_progress)]
            run_config = tune.RunConfig(
                uuid.uuid4().hex[:8], str(self.scratch), verbose=0, callbacks=callbacks
            )
            trainable = tune.with_resources(partial(tune_trial, launch=launch), resources)
            try:
                tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
            except Exception as error:
                raise _own_cause(error) from None


def _own_cause(error: BaseException) -> BaseException:
    """Tune wraps what the driver's own code raises inside it."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FreqdiffError | OSError):
            return cause
        cause = cause.__context__
    return error
