"""The `search` command: running the trials, confirming one candidate, and registering the result."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import decode_source
from typing import Any

from freqdiff.commands.job import Job, Plan, confirmation_plan, launcher_of, plan
from freqdiff.commands.prepared import Prepared, PreparedObjective
from freqdiff.commands.request import Request, flagged_changes, typed_changes
from freqdiff.commands.session import Session
from freqdiff.errors import InputError
from freqdiff.metrics.significance import Comparison
from freqdiff.noise.custom import CustomFamily
from freqdiff.noise.families import DataMatched
from freqdiff.noise.operator import Size
from freqdiff.report.page import repeat_files
from freqdiff.report.result import INCUMBENT_TITLE, WHITE_TITLE, Axis, Result
from freqdiff.schema import yaml_text
from freqdiff.settings.options import Location, Options
from freqdiff.settings.presets import override
from freqdiff.tracking.ledger import Look
from freqdiff.tracking.publish import Registration
from freqdiff.training.objective import Objective, objective_name
from freqdiff.training.protocol import AnyProtocol, slug
from freqdiff.training.records import WHITE
from freqdiff.tuning.confirmation import Confirmation
from freqdiff.tuning.space import AUTO, Range, Space, find_spaces
from freqdiff.tuning.study import Study

OUR_TRAINING = "network.", "train.", "eval.", "band.", "own.", "recipe", "run.workers"


class Search(Job):
    def __init__(
        self,
        dataset: Location | None,
        family: str | None,
        space: Location | None,
        trials: int | None,
        options: Options,
        objective: Objective | None = None,
    ) -> None:
        self.spaces, self.objective, self.scores = find_spaces(family, space), objective, objective is None
        self.auto = family in (None, AUTO) and space is None
        flags: dict[str, Any] = {"search.trials": trials}
        if objective is not None:
            flags |= _settings_for_objective(objective, options)
            if dataset is None and self.auto:
                self.spaces = [space for space in self.spaces if space.family != DataMatched.family]
        elif dataset is None:
            raise InputError("a search needs a dataset, or your own training code as objective=.")
        self.request = Request.check(dataset, options, flags)
        if len(self.spaces) > 1 and trials is None and "search.trials" not in typed_changes(options):
            # The default budget suits one family. Shared by several, it gives each too few trials to model.
            doubled = {"search.trials": 2 * self.request.settings.search.trials}
            self.request = replace(self.request, settings=override(self.request.settings, doubled))

    def run(self) -> Result:
        prepared = self.check_and_prepare()
        with Session.open(self.request, prepared, self.ledger) as session:
            study = Study(session.ledger, self.spaces, self.request.settings, prepared.protocol.metric)
            session.train("validation", study.runs(), study.remaining())
            registration, result = Registration(session.recorder, prepared.protocol.name), None
            while result is None:  # This repeats only if the registry changes during the confirmation.
                result = registration.enter(self._confirm(session, study, registration))
            session.report(result, self._repeat_files(result, registration.look))
        return result

    def plan(self) -> Plan:
        request, settings, ours = self.request, self.request.settings, not self.objective
        trials = f"{settings.search.trials}: white noise, then " + "\n".join(map(str, self.spaces))
        if (count := settings.search.trials - 1) < (families := len(self.spaces)):
            trials += (
                f"\nonly the first {count} of these get a trial: raise --trials to {families + 1} or more"
            )
        confirm = confirmation_plan(request, "one candidate and white noise", ours)
        if not settings.confirm.skipped and (count := settings.confirm.control_trials):
            confirm += "\nafter a win, controls: white with gain tuned, and with dc_gain tuned"
            confirm += f", in {count} trials each"
        name = self.objective and objective_name(self.objective)
        own = {"objective": f"{name}(operator, seed), of which lower is better"} if name else {}
        return plan(request, launcher_of(request), ours, **own, trials=trials, confirm=confirm)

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
        self.spaces = _fitted(self.spaces, prepared.protocol)
        label = AUTO if self.auto else slug("-".join(space.family for space in self.spaces))
        spaces = {space.family: space.identity() for space in self.spaces}
        self.ledger = request.ledger_for(prepared.protocol, label, space=spaces)
        return prepared

    def _confirm(self, session: Session, study: Study, registration: Registration) -> Result:
        """Test the candidate against white noise. Only a winner meets the controls and the incumbent."""
        candidate, settings, slots = (
            study.candidate(),
            self.request.settings.confirm,
            session.pool.placement.slots,
        )
        confirmation = Confirmation(
            session.ledger, [candidate], session.operators(), settings, study.metric, slots
        )
        if settings.skipped and not confirmation.look:
            return self._result(session, candidate, [])
        for look in confirmation.looks(WHITE):
            registration.number(look)
            session.confirm(confirmation.rounds(WHITE))
        [against_white] = comparisons = confirmation.comparisons(WHITE_TITLE, WHITE)
        if against_white.verdict != "better":
            return self._result(session, candidate, comparisons)

        session.train("validation", study.control_runs(), study.remaining_controls())
        controls, seeds = study.tuned_controls(), against_white.seeds
        confirmation.operators = session.operators()
        session.confirm([confirmation.runs(controls.values(), seeds)])
        comparisons += [confirmation.comparison(candidate, *control, seeds) for control in controls.items()]

        confirmation.operators = session.operators(
            registration.name_incumbent(self._result(session, candidate, comparisons))
        )
        if look.holder and look.holder in confirmation.operators:
            session.confirm(confirmation.rounds(look.holder))
            comparisons += confirmation.comparisons(INCUMBENT_TITLE, look.holder)
        return self._result(session, candidate, comparisons)

    def _result(self, session: Session, candidate: str, comparisons: list[Comparison]) -> Result:
        splits = ["validation", "test"] if comparisons else ["validation"]
        result = session.result(comparisons, [candidate, WHITE], splits)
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
        edges = next(space for space in self.spaces if space.name == chosen.group).edges(chosen.operator)
        return replace(result, trials=trials, candidate_spec=candidate, axes=axes, edges=edges)

    def _repeat_files(self, result: Result, look: Look | None) -> dict[str, str]:
        counts = {
            "search.trials": len(result.trials),
            **(look.as_settings() if look else {"confirm.seeds": 0}),
        }
        files, space = {}, self.spaces[0]
        if len(self.spaces) > 1:
            flags = "--family", ",".join(space.family for space in self.spaces)
        else:
            flags = "--space", "space.yaml"
            files["space.yaml"] = yaml_text({"family": space.family, "parameters": space.as_json()})
            if isinstance(space.kind, CustomFamily):
                files[space.kind.code.path.name] = decode_source(space.kind.code.code)
        files |= repeat_files(self.request.dataset, override(self.request.settings, counts), "search", *flags)
        if self.objective:  # A shell command cannot name a Python objective.
            del files["repeat.sh"]
        return files


def _fitted(spaces: Sequence[Space], protocol: AnyProtocol) -> list[Space]:
    """Return the spaces fitted to the images. Raise if one holds an operator that cannot train on them."""
    power = protocol.images.spectrum().power if protocol.images else None
    spaces = [space.on(protocol.size, power) for space in spaces]
    for space in spaces:
        if space.family == DataMatched.family and power is None:
            raise InputError("data_matched follows the images' spectrum: give dataset= beside objective=.")
        if isinstance(space.kind, CustomFamily) and not protocol.size:
            raise InputError(
                f"{space.family} is evaluated at the images' size: give a dataset, or set data.size."
            )
        space.check_trainable(protocol.settings.band.omitted)
    return spaces


def _settings_for_objective(objective: Objective, options: Options) -> dict[str, Any]:
    """Return the default settings for a user's objective. Refuse a bad signature or ignored settings."""
    try:
        inspect.signature(objective).bind("operator", "seed")
    except (TypeError, ValueError):
        raise InputError("objective should be a function that takes (operator, seed).") from None
    typed = flagged_changes(options)
    for key in typed:
        if key.startswith(OUR_TRAINING):
            raise InputError(
                f"{key} has no effect on your own objective, which trains and scores as it likes."
            )
    # The objective's GPU memory use is unknown, so each trial gets a whole GPU.
    return {
        key: value
        for key, value in {"launcher": "inline", "run.trials_per_gpu": 1}.items()
        if key not in typed
    }
