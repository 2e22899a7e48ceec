"""The `search` command: running the trials, confirming one candidate, and registering the result."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import decode_source
from typing import Any

from freqdiff.commands.plan import Plan, confirmation_plan, plan
from freqdiff.commands.prepared import Prepared, PreparedObjective
from freqdiff.commands.request import Request, flagged_changes, typed_changes
from freqdiff.commands.session import Session
from freqdiff.commands.training_job import TrainingJob
from freqdiff.errors import InputError
from freqdiff.metrics.significance import Comparison
from freqdiff.noise.custom import CustomFamily
from freqdiff.noise.families import DataMatched, White
from freqdiff.noise.operator import Size
from freqdiff.noise.serialization import operator_text
from freqdiff.report.page import repeat_files
from freqdiff.report.result import INCUMBENT_TITLE, WHITE_TITLE, Axis, Result, baseline_title
from freqdiff.schema import yaml_text
from freqdiff.settings.options import Data, Location, Options
from freqdiff.settings.presets import override
from freqdiff.tracking.ledger import Ledger, Look
from freqdiff.tracking.publish import Registration
from freqdiff.tracking.registry import AnyOperator
from freqdiff.training.objective import Objective, objective_name
from freqdiff.training.protocol import AnyProtocol, slug
from freqdiff.tuning.budget import FEWEST_TRIALS, Phase, confirmation_phases
from freqdiff.tuning.confirmation import Confirmation
from freqdiff.tuning.proposals import as_optuna_study
from freqdiff.tuning.space import AUTO, Range, Space, baseline_space, find_spaces
from freqdiff.tuning.study import Study
from freqdiff.user_code import names_a_file

OUR_TRAINING = "network.", "train.", "eval.", "band.", "own.", "recipe", "run.workers"


class Search(TrainingJob):
    takes_a_budget = True

    def __init__(
        self,
        dataset: Data | None,
        family: str | None,
        space: Location | None,
        trials: int | None,
        options: Options,
        objective: Objective | None = None,
        baseline: AnyOperator | None = None,
    ) -> None:
        self.spaces, self.objective, self.scores = find_spaces(family, space), objective, objective is None
        self.auto = family in (None, AUTO) and space is None
        flags: dict[str, Any] = {"search.trials": trials}
        if objective is not None:
            flags |= _settings_for_objective(objective, options, self.spaces[0].settings)
            if dataset is None and self.auto:
                self.spaces = [space for space in self.spaces if space.family != DataMatched.family]
        elif dataset is None:
            raise InputError("a search needs a dataset, or your own training code as objective=.")
        self.request = Request.check(dataset, options, flags, operators=[baseline] if baseline else [])
        self.spaces[0].check_settings(self.request.settings)
        given = next((operator for operator in self.request.operators if not operator.is_white), White())
        self.baseline = baseline_space(given, beside=self.spaces[0])
        is_shared = len(self.spaces) > 1 or self.baseline.searched
        if is_shared and trials is None and "search.trials" not in typed_changes(options):
            # The default budget suits one space. Shared by several, it gives each too few trials to model.
            doubled = {"search.trials": 2 * self.request.settings.search.trials}
            self.request = replace(self.request, settings=override(self.request.settings, doubled))

    def run(self) -> Result:
        prepared = self.check_and_prepare()
        with self.session(prepared) as session:
            study = self._study(session.ledger, prepared.protocol.metric)
            there_is_time = partial(session.budget.affords_a_trial, study.phase(), study.settings.confirm)
            session.train(study.phase(), study.runs(there_is_time))
            registration, result = Registration(session.recorder, prepared.protocol.name), None
            while result is None:  # This repeats only if the registry changes during the confirmation.
                result = registration.enter(self._confirm(session, study, registration))
            session.report(result, self._repeat_files(result, registration.look))
        return result

    def plan(self) -> Plan:
        request, settings, ours = self.request, self.request.settings, not self.objective
        first = self.baseline.operator({})
        baseline = WHITE_TITLE if first.is_white else str(first)
        trials = f"{settings.search.trials}: {baseline}, then " + "\n".join(map(str, self.spaces))
        if self.baseline.searched:
            trials += f"\nevery other trial tunes {' and '.join(self.baseline.searched)} for {baseline}"
        if (count := settings.search.trials - 1) < (families := len(self.spaces)):
            trials += (
                f"\nonly the first {count} of these get a trial: raise --trials to {families + 1} or more"
            )
        confirm = confirmation_plan(request, f"one candidate and {baseline}", ours)
        if not settings.confirm.skipped and (count := settings.confirm.control_trials):
            confirm += "\nafter a win, controls: white with gain tuned, and with dc_gain tuned"
            confirm += f", in {count} trials each"
        name = self.objective and objective_name(self.objective)
        own = {"objective": f"{name}(operator, seed), of which lower is better"} if name else {}
        return plan(request, ours, **own, trials=trials, confirm=confirm)

    def check_at(self, size: Size) -> None:
        super().check_at(size)
        for space in self.spaces:
            if space.family != DataMatched.family:
                space.on(size, None).check_trainable(self.request.settings.band.omitted)

    def prepare(self) -> Prepared | PreparedObjective:
        request = self.request
        prepared: Prepared | PreparedObjective
        if self.objective:
            images = request.protocol() if request.source else None
            prepared = PreparedObjective(self.objective, request.settings, images, request.name)
        else:
            prepared = request.prepare()
        self.baseline, *self.spaces = _fitted([self.baseline, *self.spaces], prepared.protocol)
        prepared.protocol = replace(prepared.protocol, against=self._against())
        label = AUTO if self.auto else slug("-".join(space.family for space in self.spaces))
        spaces = {space.family: space.identity() for space in self.spaces}
        self.ledger = request.ledger_for(prepared.protocol, label, space=spaces)
        return prepared

    def work(self, ledger: Ledger, seeds: int) -> list[Phase]:
        trials, confirm = self._study(ledger).phase(), self.request.settings.confirm
        # A new trial may bring a new candidate, whose seeds have yet to run.
        done = 0 if trials.runs else _confirmed(ledger)
        return [trials, *confirmation_phases(confirm, 2, seeds, done)]

    def least_work(self, ledger: Ledger) -> list[Phase]:
        trials, *confirmation = super().least_work(ledger)
        return [trials._replace(runs=min(trials.runs, FEWEST_TRIALS)), *confirmation]

    def _against(self) -> dict[str, Any]:
        """Return what sets this search's baseline apart from plain white noise."""
        operator = self.baseline.operator({})
        against = {
            "baseline": None if operator.is_white else operator.text_at(self.baseline.size),
            "baseline_table": operator.table and operator.table.fingerprint,
            "searched_settings": self.baseline.as_json(),
        }
        return {name: value for name, value in against.items() if value}

    def _study(self, ledger: Ledger, metric: str = "fid") -> Study:
        settings = self.request.settings
        fitted = ledger.fitted_to(settings.run.budget_seconds)
        return Study(ledger, self.spaces, override(settings, fitted), metric, self.baseline)

    def _confirm(self, session: Session, study: Study, registration: Registration) -> Result:
        """Test the candidate against the baseline. Only a winner meets the controls and the incumbent."""
        (candidate, baseline), ledger, budget = study.sides(), session.ledger, session.budget
        wanted, operators = self.request.settings, session.operators()
        settings = budget.fix(wanted.confirm, 2, _confirmed(ledger, study.sides()), wanted.search.trials)
        slots = session.pool.placement.slots
        confirmation = Confirmation(
            ledger, [candidate], operators, settings, study.metric, slots, budget.affords_tests, baseline
        )
        if settings.skipped and not confirmation.look:
            return self._result(session, study, [])
        for look in confirmation.looks(baseline):
            registration.number(look)
            session.confirm(confirmation.rounds(baseline))
        comparisons = confirmation.comparisons(baseline_title(operators[baseline]), baseline)
        if (won := self._result(session, study, comparisons)).verdict != "better":
            return won

        # The incumbent goes first, because it decides `best` and a budget may not leave time for both.
        confirmation.operators = session.operators(registration.name_incumbent(won))
        with_incumbent, skipped = [], []
        if look.holder and look.holder in confirmation.operators:
            if confirmation.has_time_for(confirmation.runs([look.holder], look.stops[0])):
                session.confirm(confirmation.rounds(look.holder))
                with_incumbent = confirmation.comparisons(INCUMBENT_TITLE, look.holder)
            else:
                skipped.append(INCUMBENT_TITLE)
        with_controls = self._controls(session, study, confirmation, comparisons[0].seeds)
        if with_controls is None:
            skipped.append("the controls")
        result = self._result(session, study, comparisons + (with_controls or []) + with_incumbent)
        return replace(result, skipped=skipped)

    def _controls(
        self, session: Session, study: Study, confirmation: Confirmation, seeds: int
    ) -> list[Comparison] | None:
        """Tune the controls and compare the winner with them, or return None if there is no time."""
        tuning = Phase("validation", owed := study.remaining_controls(), max(1, owed))
        if owed and not session.budget.affords([tuning, Phase.of_tests(2 * seeds)]):
            return None
        session.train(tuning, study.control_runs())
        controls, [candidate] = study.tuned_controls(), confirmation.challengers
        confirmation.operators = session.operators(confirmation.operators)
        session.confirm([confirmation.runs(controls.values(), seeds)])
        return [confirmation.comparison(candidate, *control, seeds) for control in controls.items()]

    def _result(self, session: Session, study: Study, comparisons: list[Comparison]) -> Result:
        candidate, baseline = study.sides()
        splits = ["validation", "test"] if comparisons else ["validation"]
        result = session.result(comparisons, [candidate, baseline], splits)
        trials = [
            replace(run, operator=result.operators[run.spec], metric=result.metric)
            for run in session.ledger.of_role("trial")
        ]
        axes = [
            Axis(space.name, name, isinstance(dimension, Range) and dimension.log)
            for space in self.spaces
            for name, dimension in space.searched.items()
        ]
        chosen = next(run for run in trials if run.spec == candidate)
        space = next(space for space in self.spaces if space.name == chosen.group)
        return replace(
            result,
            trials=trials,
            candidate_spec=candidate,
            baseline_spec=baseline,
            axes=axes,
            edges=space.edges(chosen.operator, study.settings),
            new_study=partial(as_optuna_study, self.spaces, trials, result.metric),
        )

    def _repeat_files(self, result: Result, look: Look | None) -> dict[str, str]:
        counts = {
            "search.trials": len(result.trials),
            **(look.as_settings() if look else {"confirm.seeds": 0}),
        }
        files, space = {}, self.spaces[0]
        flags: tuple[str, ...]
        if len(self.spaces) > 1:
            flags = "--family", ",".join(space.family for space in self.spaces)
        else:
            flags = "--space", "space.yaml"
            files["space.yaml"] = yaml_text(space.as_file())
            if isinstance(space.kind, CustomFamily):
                files[space.kind.code.path.name] = decode_source(space.kind.code.code)
        if not (baseline := self.baseline.operator({})).is_white:
            files["baseline.json"] = operator_text(baseline)
            flags += "--baseline", "baseline.json"
        files |= repeat_files(self.request.dataset, override(self.request.settings, counts), "search", *flags)
        if self.objective:  # A shell command cannot name a Python objective.
            del files["repeat.sh"]
        return files


def _confirmed(ledger: Ledger, specs: Sequence[str] = ()) -> int:
    """Return how many confirmation runs have ended for these sides, by default those of the last test."""
    if not specs and ledger.looks:
        specs = [*ledger.looks[-1].challengers, ledger.looks[-1].baseline]
    return sum(run.settled and run.spec in specs for run in ledger.of_role("confirm"))


def _fitted(spaces: Sequence[Space], protocol: AnyProtocol) -> list[Space]:
    """Return the spaces fitted to the images. Raise if one holds an operator that cannot train on them."""
    power = protocol.images.spectrum().power if protocol.images else None
    spaces = [space.on(protocol.size, power) for space in spaces]
    for space in spaces:
        if space.family == DataMatched.family and power is None:
            raise InputError("data_matched follows the images' spectrum: give dataset= beside objective=.")
        if names_a_file(space.family) and not protocol.size:
            raise InputError(
                f"{space.family} is evaluated at the images' size: give a dataset, or set data.size."
            )
        space.check_trainable(protocol.settings.band.omitted)
    return spaces


def _settings_for_objective(
    objective: Objective, options: Options, searched: Iterable[str]
) -> dict[str, Any]:
    """Return the default settings for a user's objective. Refuse a bad signature or ignored settings."""
    try:
        inspect.signature(objective).bind("operator", "seed")
    except (TypeError, ValueError):
        raise InputError("objective should be a function that takes (operator, seed).") from None
    typed = flagged_changes(options)
    for key in [*typed, *searched]:
        if key.startswith(OUR_TRAINING):
            raise InputError(
                f"{key} has no effect on your own objective, which trains and scores as it likes."
            )
    # The objective's GPU memory use is unknown, so each trial gets a whole GPU. It compiles as it likes.
    return {
        key: value
        for key, value in {"run.trials_per_gpu": 1, "run.compile": False}.items()
        if key not in typed
    }
