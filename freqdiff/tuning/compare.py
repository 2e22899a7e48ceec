"""A comparison: the confirmation alone, on any operators."""

from collections.abc import Sequence
from typing import Any

from freqdiff.errors import InputError
from freqdiff.noise.families import White
from freqdiff.noise.operator import Operator, Size
from freqdiff.report.findings import WHITE, WHITE_TITLE, Findings
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.registry import AnyOperator
from freqdiff.training.run import spec_among
from freqdiff.tuning.confirmation import Confirmation
from freqdiff.tuning.job import Job
from freqdiff.tuning.plan import Plan, comparison_plan
from freqdiff.tuning.prepared import Prepared
from freqdiff.tuning.repeat import comparison_files
from freqdiff.tuning.request import Location, Options, Request
from freqdiff.tuning.results import Comparison
from freqdiff.tuning.session import Session, locate

UNKNOWN_SIZE = 0, 0  # no operator was searched at it, so each shows its size and carry


class Compare(Job):
    """The baseline is white noise if that is among the operators or only one is given, else the first."""

    def __init__(
        self, dataset: Location, operators: Sequence[AnyOperator], seeds: int | None, options: Options
    ) -> None:
        self.request = request = Request.check(
            dataset, options, {"confirm.seeds": seeds}, operators=operators
        )
        self.operators = request.operators
        self._sides(self.operators, UNKNOWN_SIZE)
        if request.settings.confirm.skipped:
            raise InputError("a comparison needs --seeds 2 or more.")

    def plan(self) -> Plan:
        return comparison_plan(self.request, *self._sides(self.operators, UNKNOWN_SIZE)[:2])

    def prepare(self) -> Prepared:
        protocol = (prepared := self.request.prepare()).protocol
        self.sides = self._sides(list(map(protocol.fitted, self.operators)), protocol.size)
        challengers, baseline, named = self.sides
        self.question: dict[str, Any] = {"challengers": challengers, "baseline": baseline}
        if tables := sorted(operator.table.fingerprint for operator in named.values() if operator.table):
            self.question["tables"] = tables
        Ledger.check(*locate(self.request, protocol, "compare", **self.question))
        return prepared

    def perform(self, prepared: Prepared) -> Comparison:
        protocol, settings, (challengers, baseline, named) = prepared.protocol, prepared.settings, self.sides
        with Session.open(self.request, prepared, "compare", **self.question) as session:
            confirmation = Confirmation(
                session.ledger,
                challengers,
                settings.confirm,
                protocol.metric,
                session.execute,
                named,
                session.runs_at_once,
            )
            duels = confirmation.decide(WHITE_TITLE if baseline == WHITE else baseline, baseline)
            findings = Findings(
                name=session.ledger.folder.name,
                protocol=protocol,
                operators=session.operators(),
                duels=duels,
                samples=session.samples([*challengers, baseline]),
                floors=prepared.floors(["test"]),
                untrained=prepared.untrained_score(),
            )
            operators = {spec: named[spec] for spec in [baseline, *challengers]}
            repeat = comparison_files(self.request, operators, confirmation.look)
            return Comparison(findings, self.request.store.uri, session.publish(findings, repeat))

    @staticmethod
    def _sides(
        operators: Sequence[Operator], size: Size | None
    ) -> tuple[list[str], str, dict[str, Operator]]:
        """The challengers, the baseline, and the operator that each of their specs names."""
        named: dict[str, Operator] = {}
        for operator in operators:
            operator = White() if operator.is_white else operator
            named[spec_among(operator, size, named)] = operator
        baseline = WHITE if WHITE in named or len(named) < 2 else next(iter(named))
        if not (challengers := sorted(named.keys() - {baseline})):
            raise InputError("there is nothing to compare: give an --operator other than white.")
        return challengers, baseline, {WHITE: White()} | named
