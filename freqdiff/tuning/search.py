"""A search: trials, one candidate, its confirmation, and the registry."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from freqdiff.data.treatment import kept_frequencies
from freqdiff.errors import InputError
from freqdiff.noise.families import DataMatched
from freqdiff.noise.operator import Operator
from freqdiff.noise.own import Weighting
from freqdiff.progress import console
from freqdiff.report.findings import WHITE, Axis, Findings
from freqdiff.settings.presets import override
from freqdiff.tracking.ledger import LEDGER_FILE, Ledger
from freqdiff.tracking.registry import model_uri
from freqdiff.training.objective import Objective, objective_name
from freqdiff.training.protocol import AnyProtocol, slug
from freqdiff.tuning.confirmation import HOLDER_TITLE, WHITE_TITLE, confirm, look_at
from freqdiff.tuning.objective import PreparedObjective, settings_for_objective
from freqdiff.tuning.plan import Plan, search_plan
from freqdiff.tuning.repeat import search_files
from freqdiff.tuning.request import Location, Options, Request, typed_changes
from freqdiff.tuning.results import SearchResult
from freqdiff.tuning.session import Session, locate
from freqdiff.tuning.space import AUTO, Range, Space, find_spaces
from freqdiff.tuning.study import CANDIDATE, Study


class Search:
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

    def run(self) -> SearchResult:
        request = self.request
        prepared = PreparedObjective(request, self.objective) if self.objective else request.prepare()
        protocol, spaces = prepared.protocol, self._spaces_for(prepared.protocol)
        label = AUTO if self.auto else slug("-".join(space.family for space in spaces))
        self.spaces = spaces = self._as_begun(spaces, protocol) if self.auto else spaces
        with Session.open(request, prepared, label, space=_question(spaces)) as session:
            study = Study(session.ledger, spaces, request.settings, protocol.metric)
            if count := study.remaining():
                session.execute("validation", study.runs(), count)
            findings, best = self._confirm_and_register(session, study.choices())
            seeds = findings.duels[0].seeds if findings.duels else 0
            repeat = search_files(request, spaces, len(findings.trials), seeds, bool(self.objective))
            report = session.publish(findings, repeat)
        return SearchResult(findings, request.store.uri, report, model_uri(protocol.name), best)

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

    def _as_begun(self, spaces: list[Space], protocol: AnyProtocol) -> list[Space]:
        """Releases add families to the end of `auto`. A stored search keeps those that it began with."""
        for count in range(len(spaces), 1, -1):
            folder, identity = locate(self.request, protocol, AUTO, space=_question(spaces[:count]))
            if (folder / LEDGER_FILE).exists() and Ledger.read(folder).identity == identity:
                if count < len(spaces):
                    console.print(
                        f"This search began with {count} families, and keeps them. A new --name tries all."
                    )
                return spaces[:count]
        return spaces

    def _confirm_and_register(
        self, session: Session, choices: dict[str, str]
    ) -> tuple[Findings, Operator | None]:
        from freqdiff.tracking.publish import Registration

        ledger, seeds, candidate = session.ledger, self.request.settings.confirm.seeds, choices[CANDIDATE]
        rivals = {WHITE_TITLE: WHITE} | {title: spec for title, spec in choices.items() if title != CANDIDATE}
        confirmed_before = any(look.challengers == [candidate] for look in ledger.looks)
        look = look_at(ledger, [candidate], seeds) if seeds or confirmed_before else None
        findings = self._unconfirmed(session, candidate)
        while True:
            if look:
                # A holder that was entered and never run is asked for again, since only a run stores it.
                operators = findings.operators
                holder = {HOLDER_TITLE: look.holder} if look.holder and look.holder in operators else {}
                duels = confirm(ledger, look, rivals | holder, findings.metric, session.execute, operators)
                floors = session.prepared.floors(["validation", "test"])
                findings = replace(
                    findings, duels=duels, floors=floors, samples=session.samples([candidate, WHITE])
                )
            standing = session.recorder.when_caught_up(Registration(findings, self.request.store).settle)
            if not (look and standing and standing.must_meet_best):
                return findings, standing.operator if standing else None
            look.holder = standing.best
            findings = replace(findings, operators=session.operators({standing.best: standing.operator}))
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
            operators=session.operators(),
            duels=[],
            samples=session.samples([candidate, WHITE]),
            floors=session.prepared.floors(["validation"]),
            candidate=candidate,
            trials=session.ledger.of_role("trial"),
            axes=axes,
        )


def _question(spaces: Sequence[Space]) -> dict[str, Any]:
    return {space.family: space.identity() for space in spaces}
