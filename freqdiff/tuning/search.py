"""A search: trials, one candidate, its confirmation, and the registry."""

from dataclasses import replace
from typing import Any

from freqdiff.data.treatment import kept_frequencies
from freqdiff.errors import InputError
from freqdiff.noise.families import DataMatched
from freqdiff.noise.operator import Size
from freqdiff.noise.own import Weighting
from freqdiff.report.findings import HOLDER_TITLE, WHITE, WHITE_TITLE, Axis, Findings
from freqdiff.settings.presets import override
from freqdiff.tracking.ledger import Ledger, Look
from freqdiff.tracking.registry import model_uri
from freqdiff.training.objective import Objective, objective_name
from freqdiff.training.protocol import AnyProtocol, slug
from freqdiff.tuning.confirmation import Confirmation
from freqdiff.tuning.job import Job
from freqdiff.tuning.objective import PreparedObjective, settings_for_objective
from freqdiff.tuning.plan import Plan, search_plan
from freqdiff.tuning.prepared import Prepared
from freqdiff.tuning.repeat import search_files
from freqdiff.tuning.request import Location, Options, Request, typed_changes
from freqdiff.tuning.results import SearchResult
from freqdiff.tuning.session import Session, locate
from freqdiff.tuning.space import AUTO, Range, Space, find_spaces
from freqdiff.tuning.study import Study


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
        self.spaces, self.objective = find_spaces(family, space), objective
        self.auto = family in (None, AUTO) and space is None
        self.scores = objective is None
        flags: dict[str, Any] = {"search.trials": trials}
        if objective is not None:
            flags |= settings_for_objective(objective, options)
            if dataset is None and self.auto:
                self.spaces = [space for space in self.spaces if space.family != DataMatched.family]
        elif dataset is None:
            raise InputError("a search needs a dataset, or your own training code as objective=.")
        self.request = Request.check(dataset, options, flags)
        if len(self.spaces) > 1 and trials is None and "search.trials" not in typed_changes(options):
            # One family's budget would leave each too few trials to model.
            doubled = {"search.trials": 2 * self.request.settings.search.trials}
            self.request = replace(self.request, settings=override(self.request.settings, doubled))

    def plan(self) -> Plan:
        return search_plan(self.request, self.spaces, self.objective and objective_name(self.objective))

    def check_at(self, size: Size) -> None:
        super().check_at(size)
        for space in self.spaces:
            if space.family != DataMatched.family:
                space.on(size, None).check_trainable(
                    *size, kept_frequencies(self.request.settings.band.omitted, *size)
                )

    def prepare(self) -> Prepared | PreparedObjective:
        request = self.request
        prepared = PreparedObjective(request, self.objective) if self.objective else request.prepare()
        self.spaces = self._spaces_for(prepared.protocol)
        self.label = AUTO if self.auto else slug("-".join(space.family for space in self.spaces))
        self.question = {"space": {space.family: space.identity() for space in self.spaces}}
        Ledger.check(*locate(request, prepared.protocol, self.label, **self.question))
        return prepared

    def perform(self, prepared: Prepared | PreparedObjective) -> SearchResult:
        request, protocol, spaces = self.request, prepared.protocol, self.spaces
        with Session.open(request, prepared, self.label, **self.question) as session:
            study = Study(session.ledger, spaces, request.settings, protocol.metric)
            if count := study.remaining():
                session.execute("validation", study.runs(), count)
            findings = self._unconfirmed(session, study.candidate())
            findings, look = self._confirm_and_register(session, study, findings)
            repeat = search_files(request, spaces, len(findings.trials), look, bool(self.objective))
            report = session.publish(findings, repeat)
        return SearchResult(findings, request.store.uri, report, model_uri(protocol.name))

    def _spaces_for(self, protocol: AnyProtocol) -> list[Space]:
        power = protocol.images.spectrum().power if protocol.images else None
        spaces = [space.on(protocol.size, power) for space in self.spaces]
        for space in spaces:
            if space.family == DataMatched.family and power is None:
                raise InputError(
                    "data_matched follows the images' spectrum: give dataset= beside objective=."
                )
            if isinstance(space.kind, Weighting) and not protocol.size:
                raise InputError(
                    f"{space.family} is evaluated at the images' size: give a dataset, or set data.size."
                )
            if size := protocol.size:
                space.check_trainable(*size, kept_frequencies(protocol.settings.band.omitted, *size))
        return spaces

    def _confirm_and_register(
        self, session: Session, study: Study, findings: Findings
    ) -> tuple[Findings, Look | None]:
        from freqdiff.tracking.publish import Registration, enter_look

        ledger, store, caught_up = session.ledger, self.request.store, session.recorder.when_caught_up
        confirmation = Confirmation(
            ledger,
            [findings.candidate],
            self.request.settings.confirm,
            findings.metric,
            session.execute,
            findings.operators,
            session.runs_at_once,
            enter=lambda look: caught_up(
                lambda mirror: enter_look(mirror, store, findings.protocol.name, look)
            ),
        )
        while True:
            if confirmation.look or not confirmation.settings.skipped:
                findings = self._confirmed(session, study, confirmation, findings)
            look = confirmation.look
            standing = caught_up(Registration(findings, store, look).settle)
            if standing is None:
                return findings, look
            confirmation.operators = operators = session.operators({standing.best: standing.operator})
            if look and standing.must_meet_best:
                look.holder = standing.best
                ledger.save()
            elif not standing.renumbered:
                return replace(findings, operators=operators, best=standing.best), look

    @staticmethod
    def _confirmed(
        session: Session, study: Study, confirmation: Confirmation, findings: Findings
    ) -> Findings:
        """Against white noise. Only a winner goes on to meet the controls and the holder of `best`."""
        duels = confirmation.decide(WHITE_TITLE, WHITE)
        if duels[0].verdict == "better":
            if count := study.remaining_controls():
                session.execute("validation", study.control_runs(), count)
            duels += confirmation.beside(study.tuned_controls(), duels[0])
            # A holder that was entered and never run is asked for again, since only a run stores it.
            if (look := confirmation.look) and look.holder and look.holder in confirmation.operators:
                duels += confirmation.against(HOLDER_TITLE, look.holder)
        return replace(
            findings,
            operators=session.operators(),
            duels=duels,
            samples=session.samples([findings.candidate, WHITE]),
            floors=session.prepared.floors(["validation", "test"]),
            untrained=session.prepared.untrained_score(),
        )

    def _unconfirmed(self, session: Session, candidate: str) -> Findings:
        axes = [
            Axis(space.name, name, isinstance(dimension, Range) and dimension.log)
            for space in self.spaces
            for name, dimension in space.searched.items()
        ]
        trials = session.ledger.of_role("trial")
        chosen = next(run for run in trials if run.spec == candidate)
        space = next(space for space in self.spaces if space.name == chosen.group)
        return Findings(
            name=session.ledger.folder.name,
            protocol=session.prepared.protocol,
            operators=session.operators(),
            duels=[],
            samples=session.samples([candidate, WHITE]),
            floors=session.prepared.floors(["validation"]),
            candidate=candidate,
            trials=trials,
            axes=axes,
            edges=space.edges(chosen.operator),
        )
