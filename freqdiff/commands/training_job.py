"""The base class of the commands that train, and keep their runs in a ledger."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from freqdiff.commands.forecast import Forecast
from freqdiff.commands.job import Job
from freqdiff.commands.plan import DryRun
from freqdiff.commands.prepared import Prepared, PreparedObjective, stand_in_probe
from freqdiff.commands.session import Session
from freqdiff.errors import InputError
from freqdiff.runtime.pool import Pool, RayPool
from freqdiff.terminal import announce
from freqdiff.tracking.ledger import Ledger
from freqdiff.tuning.budget import Budget, Phase


class TrainingJob(Job):
    """A job whose runs are kept in a ledger."""

    ledger: Ledger  # as `prepare` found it
    objective: Any = None  # a user's own training function, if any
    takes_a_budget = False
    takes_all_images = False

    @abstractmethod
    def work(self, ledger: Ledger, seeds: int) -> list[Phase]:
        """Return the runs that the ledger still lacks, if confirmation takes this many seeds."""

    def least_work(self, ledger: Ledger) -> list[Phase]:
        """Return the fewest runs that end in a verdict."""
        return self.work(ledger, self.request.settings.confirm.stops[0])

    @contextmanager
    def session(self, prepared: Prepared | PreparedObjective) -> Iterator[Session]:
        with Session.open(self.request, prepared, self.ledger, partial(self._forecast, prepared)) as session:
            session.budget.require(self.least_work(session.ledger))
            yield session

    def _check_before_download(self) -> bool:
        if self.request.settings.run.budget and not self.takes_a_budget:
            raise InputError("only search and compare can fit their runs to a budget.")
        if self.request.settings.train.all_images and not self.takes_all_images:
            raise InputError("train.all_images leaves no images to choose by, so only `train` takes it.")
        return super()._check_before_download()

    def _rehearsed(self, found: DryRun, prepared: Prepared | PreparedObjective | None) -> DryRun:
        """Add the probe's estimate. Random images and weights stand in for those not yet downloaded."""
        request = self.request
        with TemporaryDirectory(prefix="freqdiff-") as scratch:
            ledger = getattr(self, "ledger", None) or Ledger(Path(scratch), {})
            forecast = self._forecast(prepared, replace(ledger, folder=Path(scratch)))
            budget = Budget(request.settings.run.budget_seconds, ledger, forecast)
            with forecast.pool:
                budget.require(self.least_work(ledger))
                estimate = forecast.estimate(budget.limit)
        left = (
            ["whether a trial starts and fits in memory"]
            if self.objective
            else ["whether training stays finite"]
        )
        left += ["whether the MLflow server takes the record"] if request.store.is_server else []
        if estimate:
            announce(estimate.as_plan(), "Expected")
        plan = found.plan | (estimate.as_plan() if estimate else {})
        return replace(found, plan=plan, unchecked=found.unchecked + left, estimate=estimate)

    def _forecast(self, prepared: Prepared | PreparedObjective | None, ledger: Ledger) -> Forecast:
        request, settings = self.request, self.request.settings
        share = 1 if self.objective else settings.train.batch // settings.run.workers
        pool = self._kind_of_pool()(request.placement, share, ledger.folder / "ray.log")
        work = partial(self.work, ledger)
        if self.objective:
            return Forecast(pool, settings, None, lambda split: 0, work, self.started)
        if isinstance(prepared, Prepared) and not request.weights_downloads():
            return Forecast(pool, settings, prepared.probe, prepared.uncached_images, work, self.started)
        shape = prepared.dataset.train.shape[1:] if isinstance(prepared, Prepared) else request.expected_shape
        references = settings.eval.references + settings.eval.samples
        return Forecast(
            pool,
            settings,
            partial(stand_in_probe, settings, shape),
            lambda split: references,
            work,
            self.started,
        )

    def _kind_of_pool(self) -> type[Pool]:
        return RayPool
