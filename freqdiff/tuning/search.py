"""The two jobs that end in a verdict: a search, and a comparison."""

from collections.abc import Sequence
from dataclasses import replace

from freqdiff.errors import InputError
from freqdiff.noise.forms import parse_operator
from freqdiff.report.findings import WHITE, Axis, Findings
from freqdiff.settings.presets import override
from freqdiff.tracking.registry import AnyOperator, find_operator, model_uri
from freqdiff.tuning.confirmation import HOLDER_TITLE, WHITE_TITLE, confirm, look_at
from freqdiff.tuning.plan import Plan, comparison_plan, search_plan
from freqdiff.tuning.repeat import comparison_files, search_files
from freqdiff.tuning.request import Location, Options, Request, typed_changes
from freqdiff.tuning.results import Comparison, SearchResult
from freqdiff.tuning.session import Session
from freqdiff.tuning.space import AUTO, Range, find_spaces
from freqdiff.tuning.study import CANDIDATE, Study


class Search:
    def __init__(
        self,
        dataset: Location,
        family: str | None,
        space: Location | None,
        trials: int | None,
        options: Options,
    ) -> None:
        self.spaces = find_spaces(family, space)
        self.request = Request.check(dataset, options, flags={"search.trials": trials})
        if len(self.spaces) > 1 and trials is None and "search.trials" not in typed_changes(options):
            # One family's budget would leave each too few trials to model.
            doubled = {"search.trials": 2 * self.request.settings.search.trials}
            self.request = replace(self.request, settings=override(self.request.settings, doubled))
        if self.request.settings.search.trials <= (count := len(self.spaces)):
            raise InputError(f"white noise and {count} families need --trials {count + 1} or more.")

    def plan(self) -> Plan:
        return search_plan(self.request, self.spaces)

    def run(self) -> SearchResult:
        request, prepared = self.request, self.request.prepare()
        for space in self.spaces:
            space.check_trainable(*prepared.size)
        label = self.spaces[0].family if len(self.spaces) == 1 else AUTO
        question = {space.family: space.as_json() for space in self.spaces}
        with Session.open(request, prepared, label, space=question) as session:
            study = Study(session.ledger, self.spaces, request.settings)
            if count := study.remaining():
                session.execute("validation", study.runs(), count)
            findings, best = self._confirm_and_register(session, study.choices())
            seeds = findings.duels[0].seeds if findings.duels else 0
            repeat = search_files(request, self.spaces, len(findings.trials), seeds)
            report = session.publish(findings, repeat)
        uri = model_uri(prepared.protocol.name)
        return SearchResult(findings, request.store.uri, report, uri, parse_operator(best) if best else None)

    def _confirm_and_register(self, session: Session, choices: dict[str, str]) -> tuple[Findings, str | None]:
        from freqdiff.tracking.publish import Registration

        ledger, seeds, candidate = session.ledger, self.request.settings.confirm.seeds, choices[CANDIDATE]
        rivals = {WHITE_TITLE: WHITE} | {title: spec for title, spec in choices.items() if title != CANDIDATE}
        confirmed_before = any(look.challengers == [candidate] for look in ledger.looks)
        look = look_at(ledger, [candidate], seeds) if seeds or confirmed_before else None
        findings = self._unconfirmed(session, candidate)
        while True:
            if look:
                holder = {HOLDER_TITLE: look.holder} if look.holder else {}
                duels = confirm(ledger, look, rivals | holder, findings.metric, session.execute)
                floors = session.floors("validation", "test")
                findings = replace(
                    findings, duels=duels, floors=floors, samples=session.samples([candidate, WHITE])
                )
            standing = session.recorder.when_caught_up(Registration(findings, self.request.store).settle)
            if not (look and standing and standing.must_meet_best):
                return findings, standing.best if standing else None
            look.holder = standing.best
            ledger.save()

    def _unconfirmed(self, session: Session, candidate: str) -> Findings:
        axes = [
            Axis(space.name, name, isinstance(dimension, Range) and dimension.log)
            for space in self.spaces
            for name, dimension in space.searched.items()
        ]
        return Findings(
            name=session.ledger.folder.name,
            protocol=session.prepared.protocol,
            duels=[],
            samples=session.samples([candidate, WHITE]),
            floors=session.floors("validation"),
            candidate=candidate,
            trials=session.ledger.of_role("trial"),
            axes=axes,
        )


class Compare:
    """The baseline is white noise if that is among the operators or only one is given, else the first."""

    def __init__(
        self, dataset: Location, operators: Sequence[AnyOperator], seeds: int | None, options: Options
    ) -> None:
        self.request = request = Request.check(dataset, options, flags={"confirm.seeds": seeds})
        found = [find_operator(operator, request.store) for operator in operators]
        specs = list(dict.fromkeys(WHITE if operator.is_white else str(operator) for operator in found))
        self.baseline = WHITE if WHITE in specs or len(specs) < 2 else specs[0]
        self.challengers = sorted(spec for spec in specs if spec != self.baseline)
        if not self.challengers:
            raise InputError("there is nothing to compare: give an --operator other than white.")
        if not request.settings.confirm.seeds:
            raise InputError("a comparison needs --seeds 2 or more.")

    def plan(self) -> Plan:
        return comparison_plan(self.request, self.challengers, self.baseline)

    def run(self) -> Comparison:
        prepared, settings = self.request.prepare(), self.request.settings
        specs = [*self.challengers, self.baseline]
        for spec in specs:
            parse_operator(spec).trainable_weights(*prepared.size)
        question = {"challengers": self.challengers, "baseline": self.baseline}
        with Session.open(self.request, prepared, "compare", **question) as session:
            look = look_at(session.ledger, self.challengers, settings.confirm.seeds)
            rival = {WHITE_TITLE if self.baseline == WHITE else self.baseline: self.baseline}
            duels = confirm(session.ledger, look, rival, settings.eval.objective, session.execute)
            name = session.ledger.folder.name
            findings = Findings(
                name, prepared.protocol, duels, session.samples(specs), session.floors("test")
            )
            repeat = comparison_files(self.request, [self.baseline, *self.challengers], look.seeds)
            return Comparison(findings, self.request.store.uri, session.publish(findings, repeat))
