"""Where trials run: in this process, or on Ray Train's workers."""

import pickle
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from freqdiff.errors import FreqdiffError
from freqdiff.runtime.autoscaler import AutoscalerWatchdog
from freqdiff.runtime.cluster import joined, local_ray, releasing_reservations
from freqdiff.runtime.crash import ATTEMPTS, KILLED, Crash
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.ray_compat import HEAD
from freqdiff.runtime.workdir import Workdir
from freqdiff.system import environment
from freqdiff.terminal import console
from freqdiff.training.objective import ObjectiveTask
from freqdiff.training.records import Report, Run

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
# A task depends on the placement, which changes if GPU memory runs out or the compiler fails.
TaskFor = Callable[[Placement], Any]


class Setback(NamedTuple):
    crash: Crash
    unfinished: list[Run]


class Pool(ExitStack):
    """Runs trials in this process. One model on one worker gains nothing from Ray."""

    def __init__(self, placement: Placement, batch: int, log: Path) -> None:
        """`batch` is how many images a worker trains on in a step, or 1 if a step cannot be split."""
        super().__init__()
        self.placement, self.batch, self.log = placement, batch, log

    def run(
        self,
        task_for: TaskFor,
        runs: Iterator[Run],
        listen: Listen,
        at_once: int = 1,
        searching: bool = False,
    ) -> None:
        """Call the task's `trial` on each run, `at_once` at a time, and pass its reports to `listen`.

        `searching` says that each run is proposed from the results of those before it.
        """
        while setback := self._attempt(task_for(self.placement), runs, listen, at_once, searching):
            self._adapt(setback.crash, sharing=self.placement.sharing(at_once))
            runs = chain(setback.unfinished, runs)

    def call(self, function_for: TaskFor, copies: int = 1) -> list[Any]:
        """Call a function in `copies` slots at once, and return the results."""
        losses = 0
        while True:
            results = self._call(function_for(self.placement), copies)
            if not (crash := next((result for result in results if isinstance(result, Crash)), None)):
                return results
            if crash.cause in self._remediable:
                self._adapt(crash, sharing=1)
            elif crash.cause != "lost":
                raise FreqdiffError(crash.message)
            elif (losses := losses + 1) == ATTEMPTS:
                raise FreqdiffError(f"a worker died {ATTEMPTS} times ({crash.message}): see {self.log}.")

    def expect(self, at_once: int) -> None:
        """Start, without waiting, the workers that will run this many trials at a time."""

    @property
    def _remediable(self) -> set[str]:
        """Return the causes of a crash that another placement may cure."""
        return {"gpu_memory", "compiler"} if self.placement.settings.compile else {"gpu_memory"}

    def _adapt(self, crash: Crash, sharing: int) -> None:
        """Change the placement after a crash, which came while `sharing` trials had one card."""
        parts = self.placement.settings.micro_batches
        if crash.cause == "compiler":
            self.placement = self.placement.changed(compile=False)
            console.print(f"Going on without the compiler, which is slower. {crash.message}")
        elif sharing > 1:
            self.placement = self.placement.changed(trials_per_gpu=sharing - 1)
            console.print(f"Out of GPU memory. Going on with run.trials_per_gpu={sharing - 1}.")
        elif parts < self.batch:
            parts = min(2 * parts, self.batch)
            self.placement = self.placement.changed(trials_per_gpu=1, micro_batches=parts)
            console.print(f"Out of GPU memory. Going on with each batch in {parts} parts.")
        else:
            raise FreqdiffError(
                "one trial alone does not fit in GPU memory: use smaller images or a smaller network."
            )

    def _attempt(
        self, task: Any, runs: Iterator[Run], listen: Listen, at_once: int, searching: bool
    ) -> Setback | None:
        """Run trials until they are done, or until a crash calls for another placement."""
        for run in runs:
            listen(Report(run))
            try:
                for report in task.trial(run):
                    listen(report)
            except RuntimeError as error:  # torch raises its failures as RuntimeError.
                if (crash := Crash.of(error)).cause in self._remediable:
                    return Setback(crash, [run])
                raise FreqdiffError(crash.message) from error
        return None

    def _call(self, function: Callable[[], Any], copies: int) -> list[Any]:
        try:
            return [function()]
        except RuntimeError as error:
            return [Crash.of(error)]


class RayPool(Pool):
    """Ray Tune schedules a search's trials. Ray Train's workers run them, and last as long as the pool."""

    def __init__(self, placement: Placement, batch: int, log: Path) -> None:
        super().__init__(placement, batch, log)
        self.scratch, self.workdir = "", Workdir(Path.cwd())

    def expect(self, at_once: int) -> None:
        if not self.scratch:
            self._start_ray()
        import ray

        from freqdiff.runtime.dispatcher import SlotSize

        placement = self.placement
        size = SlotSize(placement.settings.workers, placement.resources)
        ray.get(self.dispatcher.start.remote(size, placement.slots_for(at_once)))

    def _start_ray(self) -> None:
        address = self.placement.address
        scratch = self.enter_context(TemporaryDirectory(prefix="freqdiff-", ignore_cleanup_errors=True))
        if address:
            self.enter_context(joined(address, self.log))
        else:
            self.enter_context(local_ray(self.placement.hosts[0], self.placement.threads, self.log))
        import ray

        from freqdiff.runtime.dispatcher import Dispatcher

        actor = ray.remote(num_cpus=0, resources=ON_HEAD, max_concurrency=100_000)(Dispatcher)
        self.dispatcher: Any = actor.remote(scratch, bool(address))
        self.scratch = scratch
        if address:  # A cluster outlives this pool, and would keep its workers and their resources.
            self.enter_context(releasing_reservations())
            self.callback(ray.kill, self.dispatcher)

    def _attempt(
        self, task: Any, runs: Iterator[Run], listen: Listen, at_once: int, searching: bool
    ) -> Setback | None:
        self.expect(at_once)
        import ray

        from freqdiff.runtime.searcher import RunSearcher

        if self.placement.address and isinstance(task, ObjectiveTask) and not self.workdir.marker:
            self.workdir = Workdir(self.workdir.folder, f".freqdiff-{uuid.uuid4().hex}")
            self.enter_context(self.workdir.marked())
        searcher = RunSearcher(runs, listen, self.dispatcher, self._remediable)
        # Tune starts a process for each slot, which takes seconds that a fixed list of runs need not spend.
        schedule = self._tune if searching else self._hand_out
        schedule(ray.put((self.workdir, task)), searcher, min(at_once, self.placement.slots))
        return Setback(searcher.setback, list(searcher.again)) if searcher.setback else None

    def _call(self, function: Callable[[], Any], copies: int) -> list[Any]:
        self.expect(copies)
        import ray
        import ray.tune  # The trials need it next, and the driver is idle while the workers start.

        shared = ray.put((Workdir(self.workdir.folder), function))
        results = [self.dispatcher.perform.remote([shared], None) for _ in range(copies)]
        while ray.wait(results, num_returns=copies, timeout=1)[1]:
            self._watchdog()
        return [pickle.loads(ending) if ending else KILLED for ending in ray.get(results)]

    @cached_property
    def _watchdog(self) -> Callable[[], None]:
        return AutoscalerWatchdog(self.placement).check if self.placement.address else lambda: None

    def _hand_out(self, task: Any, searcher: "RunSearcher", at_once: int) -> None:
        import ray

        from freqdiff.runtime.searcher import TICK_SECONDS

        pending: dict[Any, str] = {}
        while True:
            while len(pending) < at_once and isinstance(
                config := searcher.suggest(key := uuid.uuid4().hex), dict
            ):
                pending[self.dispatcher.perform.remote([task], config["run"])] = key
            if not pending:
                return
            for ended in ray.wait(list(pending), timeout=TICK_SECONDS)[0]:
                with suppress(ray.exceptions.RayError):  # The searcher reports a run that has no result.
                    searcher.on_trial_result(pending[ended], {"ending": ray.get(ended)})
                searcher.on_trial_complete(pending.pop(ended))
            searcher.collect_progress()
            self._watchdog()

    def _tune(self, task: Any, searcher: "RunSearcher", at_once: int) -> None:
        from ray import tune

        from freqdiff.runtime.dispatcher import tune_trial
        from freqdiff.runtime.searcher import Ticker

        # Tune's function only waits for a Train worker. Reserving a CPU for it would deadlock the two.
        trainable = tune.with_resources(
            partial(tune_trial, dispatcher=self.dispatcher, task=[task]),
            tune.PlacementGroupFactory([ON_HEAD]),
        )
        config = tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=at_once,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        with (
            environment(TUNE_SWITCHES),
            warnings.catch_warnings(action="ignore"),
        ):
            callbacks = [Ticker(searcher.collect_progress), Ticker(self._watchdog)]
            run_config = tune.RunConfig(uuid.uuid4().hex[:8], self.scratch, verbose=0, callbacks=callbacks)
            try:
                tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
            except Exception as error:
                raise _own_cause(error) from None


def _own_cause(error: BaseException) -> BaseException:
    """Return the FreqdiffError or OSError that Tune has wrapped in `error`, or else `error` itself."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FreqdiffError | OSError):
            return cause
        cause = cause.__context__
    return error
