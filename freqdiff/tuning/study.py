"""The study: which trials a search still owes, and the candidate that they point to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from freqdiff.errors import FreqdiffError
from freqdiff.files import digest
from freqdiff.report.findings import WHITE
from freqdiff.settings.sections import Settings
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.objective import SCORE
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Role, Run, saved_form
from freqdiff.tuning.proposals import next_space, propose
from freqdiff.tuning.selection import choose
from freqdiff.tuning.space import Space, control_spaces
from freqdiff.tuning.suggestions import suggest

CANDIDATE = "candidate"


@dataclass
class Study:
    """Holds no state of its own: all is read from the ledger, which is what makes resuming safe."""

    ledger: Ledger
    spaces: Sequence[Space]
    settings: Settings
    metric: str = "fid"

    def __post_init__(self) -> None:
        confirm = self.settings.confirm
        # A search of the white family has no shape for controls to test.
        controlled = confirm.seeds and confirm.control_trials and self.spaces[0].family != "white"
        self.controls = control_spaces() if controlled else []

    def remaining(self) -> int:
        new = max(0, self.settings.search.trials - len(self.ledger.of_role("trial")))
        new += sum(
            max(0, self.settings.confirm.control_trials - len(self._in(space))) for space in self.controls
        )
        finished = not new and self._choice_key() in self.ledger.choices
        return 0 if finished else new + len(self._unsettled())

    def runs(self) -> Iterator[Run]:
        """Each run is proposed only when it is asked for, and must be in the ledger before the next is."""
        yield from self._unsettled()
        budget = self.settings.search.trials
        while len(trials := self.ledger.of_role("trial")) < budget:
            yield self._new("trial", next_space(self.spaces, trials, self.metric, budget) if trials else None)
        for space in self.controls:
            while len(self._in(space)) < self.settings.confirm.control_trials:
                yield self._new("control", space)

    def choices(self) -> dict[str, str]:
        """The candidate and the tuned controls, fixed for good before any of them sees the test split."""
        key = self._choice_key()
        if key not in self.ledger.choices:
            trials = self.ledger.of_role("trial")
            if not (candidate := choose(self.spaces, trials, self.metric)):
                raise FreqdiffError(_why_no_candidate(trials, self.metric))
            tuned = {space.name: choose([space], self._in(space), self.metric) for space in control_spaces()}
            self.ledger.choices[key] = {CANDIDATE: candidate} | {name: s for name, s in tuned.items() if s}
            self.ledger.save()
        return self.ledger.choices[key]

    def _new(self, role: Role, space: Space | None) -> Run:
        number, salt = len(self.ledger.of_role(role)), digest(self.ledger.identity)
        seed = derive_seed(salt, role, number)
        if space is None:
            return Run(f"{role}-{number:03}", role, "baseline", number, WHITE, seed)
        earlier = self._in(space)
        operator = None if earlier or role == "control" else suggest(space, self.settings.recipe)
        operator = operator or propose(space, earlier, self.metric, derive_seed(salt, space.name))
        return Run(
            f"{role}-{number:03}", role, space.name, number, str(operator), seed, saved=saved_form(operator)
        )

    def _in(self, space: Space) -> list[Run]:
        return [run for run in self._explored() if run.group == space.name]

    def _explored(self) -> list[Run]:
        return self.ledger.of_role("trial") + self.ledger.of_role("control")

    def _unsettled(self) -> list[Run]:
        return [run for run in self._explored() if not run.settled]

    def _choice_key(self) -> str:
        controls = len(self.ledger.of_role("control"))
        return f"{len(self.ledger.of_role('trial'))} trials, {controls} control trials"


def _why_no_candidate(trials: Sequence[Run], metric: str) -> str:
    lost = [run for run in trials if run.state != "complete"]
    if not lost:
        return "every trial was white noise itself: widen the space."
    states = " and ".join(f"{count} {state}" for state, count in Counter(run.state for run in lost).items())
    remedy = " Lower train.lr." if lost[-1].state == "diverged" and metric != SCORE else ""
    return f"no trial but white noise can be confirmed: {states}. The last: {lost[-1].error}.{remedy}"
