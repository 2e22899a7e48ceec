"""The `compare` command: a search's confirmation step, run alone on any operators."""

from collections.abc import Sequence
from typing import Any

from freqdiff.commands.plan import Plan, confirmation_plan, plan
from freqdiff.commands.prepared import Prepared
from freqdiff.commands.request import Request
from freqdiff.commands.training_job import TrainingJob
from freqdiff.errors import InputError
from freqdiff.noise.families import White
from freqdiff.noise.operator import Operator, Size
from freqdiff.noise.serialization import operator_text
from freqdiff.report.page import repeat_files
from freqdiff.report.result import WHITE_TITLE, Result
from freqdiff.settings.options import Data, Options
from freqdiff.settings.presets import override
from freqdiff.settings.sections import Settings
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.registry import AnyOperator
from freqdiff.training.records import WHITE, spec_among
from freqdiff.tuning.budget import Phase, confirmation_phases
from freqdiff.tuning.confirmation import Confirmation

UNKNOWN_SIZE = 0, 0  # No operator has this size, so a searched operator's spec shows its size and carry.


class Compare(TrainingJob):
    """Tests operators against a baseline. By default that is white noise, or the first of several others."""

    takes_a_budget = True

    def __init__(
        self,
        dataset: Data,
        operators: Sequence[AnyOperator],
        seeds: int | None,
        options: Options,
        baseline: AnyOperator | None = None,
    ) -> None:
        self.first_is_baseline = bool(baseline)
        listed = [baseline, *operators] if baseline else operators
        self.request = request = Request.check(dataset, options, {"confirm.seeds": seeds}, operators=listed)
        self._sides(request.operators, UNKNOWN_SIZE)
        if request.settings.confirm.skipped:
            raise InputError("a comparison needs --seeds 2 or more.")

    def run(self) -> Result:
        prepared, settings = self.check_and_prepare(), self.request.settings
        challengers, baseline, named = self.sides
        with self.session(prepared) as session:
            metric, slots = prepared.protocol.metric, session.pool.placement.slots
            ledger, budget = session.ledger, session.budget
            confirm = budget.fix(settings.confirm, len(challengers) + 1, ledger.settled)
            confirmation = Confirmation(
                ledger, challengers, named, confirm, metric, slots, budget.affords_tests
            )
            for look in confirmation.looks(baseline):
                session.confirm(confirmation.rounds(baseline))
                settings = override(self.request.settings, look.as_settings())
            comparisons = confirmation.comparisons(WHITE_TITLE if baseline == WHITE else baseline, baseline)
            result = session.result(comparisons, [*challengers, baseline], ["test"])
            session.report(result, self._repeat_files(settings))
        return result

    def plan(self) -> Plan:
        challengers, baseline, _ = self._sides(self.request.operators, UNKNOWN_SIZE)
        compare = confirmation_plan(self.request, f"{', '.join(challengers)} against {baseline}")
        return plan(self.request, compare=compare)

    def prepare(self) -> Prepared:
        protocol = (prepared := self.request.prepare()).protocol
        self.sides = self._sides(list(map(protocol.fitted, self.request.operators)), protocol.size)
        challengers, baseline, named = self.sides
        question: dict[str, Any] = {"challengers": challengers, "baseline": baseline}
        if tables := sorted(operator.table.fingerprint for operator in named.values() if operator.table):
            question["tables"] = tables
        self.ledger = self.request.ledger_for(protocol, "compare", **question)
        return prepared

    def work(self, ledger: Ledger, seeds: int) -> list[Phase]:
        operators = len(self._sides(self.request.operators, UNKNOWN_SIZE)[0]) + 1
        return confirmation_phases(self.request.settings.confirm, operators, seeds, ledger.settled)

    def _repeat_files(self, settings: Settings) -> dict[str, str]:
        (challengers, baseline, named), files, flags = self.sides, {}, []
        for number, spec in enumerate([baseline, *challengers]):
            if (operator := named[spec]).table:
                spec = f"operator-{number}.json"
                files[spec] = operator_text(operator)
            flags += ["--operator" if number else "--baseline", spec]
        return files | repeat_files(self.request.dataset, settings, "compare", *flags)

    def _sides(
        self, operators: Sequence[Operator], size: Size | None
    ) -> tuple[list[str], str, dict[str, Operator]]:
        """Return the challengers' specs, the baseline's spec, and every operator by its spec."""
        named: dict[str, Operator] = {}
        for operator in operators:
            operator = White(settings=operator.settings) if operator.is_white else operator
            named[spec_among(operator, size, named)] = operator
        if self.first_is_baseline:
            baseline = next(iter(named))
        else:
            whites = (spec for spec, operator in named.items() if operator.is_white)
            baseline = next(whites, WHITE if len(named) < 2 else next(iter(named)))
        if not (challengers := sorted(named.keys() - {baseline})):
            raise InputError(f"there is nothing to compare: give an --operator other than {baseline}.")
        return challengers, baseline, {WHITE: White()} | named
