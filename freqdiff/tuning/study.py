"""The study: the trials and controls that a search has yet to run, and the candidate that it chooses."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from freqdiff.errors import FreqdiffError
from freqdiff.files import digest
from freqdiff.noise.operator import Operator
from freqdiff.settings.presets import flatten
from freqdiff.settings.sections import Settings
from freqdiff.tracking.ledger import Ledger, Proposal
from freqdiff.training.objective import SCORE
from freqdiff.training.records import Role, Run, derive_seed
from freqdiff.tuning.budget import Phase
from freqdiff.tuning.proposals import choose, next_space, propose, suggest
from freqdiff.tuning.space import BASELINE, Space, baseline_space, control_spaces

CANDIDATE = "candidate"
WAVES = 3
FEWEST_AT_ONCE = 2


@dataclass
class Study:
    """Plans a search's trials. All state is read from the ledger, which makes resuming safe."""

    ledger: Ledger
    spaces: Sequence[Space]
    settings: Settings
    metric: str = "fid"
    baseline: Space = field(default_factory=baseline_space)

    def remaining(self) -> int:
        new = max(
            0, self.settings.search.trials - len(self.ledger.of_role("trial")) - len(self._lost("trial"))
        )
        return self._owed("trial", new)

    def phase(self) -> Phase:
        """Return the trials left. Few run at once, so that later proposals can learn from earlier scores."""
        settings = self.settings
        at_once = settings.run.parallel or max(FEWEST_AT_ONCE, math.ceil(settings.search.trials / WAVES))
        return Phase("validation", remaining := self.remaining(), min(at_once, max(1, remaining)))

    def runs(self, there_is_time: Callable[[], bool] = lambda: True) -> Iterator[Run]:
        """Yield the trials to run, proposing each on demand. Record each in the ledger before the next."""
        yield from self._unsettled("trial") + self._lost("trial")
        while len(trials := self.ledger.of_role("trial")) < self.settings.search.trials and there_is_time():
            yield self._new("trial", self._next_space(trials))

    def sides(self) -> tuple[str, str]:
        """Return the candidate's and the baseline's specs, fixed in the ledger before any test score."""
        key, trials = self._choice_key("trial"), self.ledger.of_role("trial")
        if key not in self.ledger.choices:
            baseline, metric = trials[0].operator, self.metric
            candidate = choose(self.spaces, trials, metric, lambda tried: not tried.same_noise_as(baseline))
            if not candidate:
                raise FreqdiffError(_why_no_candidate(trials, metric))
            tuned = self.baseline.searched and choose([self.baseline], trials, metric, lambda tried: True)
            self.ledger.choices[key] = {CANDIDATE: candidate} | ({BASELINE: tuned} if tuned else {})
            self.ledger.save()
        return self.ledger.choices[key][CANDIDATE], self.ledger.choices[key].get(BASELINE, trials[0].spec)

    def remaining_controls(self) -> int:
        lost = Counter(run.group for run in self._lost("control"))
        counts = [len(self._in(space)) + lost[space.name] for space in self._controls]
        return self._owed("control", sum(max(0, self.settings.confirm.control_trials - n) for n in counts))

    def control_runs(self) -> Iterator[Run]:
        yield from self._unsettled("control") + self._lost("control")
        for space in self._controls:
            while len(self._in(space)) < self.settings.confirm.control_trials:
                yield self._new("control", space)

    def tuned_controls(self) -> dict[str, str]:
        """Return each control's best spec by title. Like the candidate, these are fixed in the ledger."""
        if (key := self._choice_key("control")) not in self.ledger.choices:
            tuned = {space.name: choose([space], self._in(space), self.metric) for space in self._controls}
            self.ledger.choices[key] = {title: spec for title, spec in tuned.items() if spec}
            self.ledger.save()
        return self.ledger.choices[key]

    @property
    def _controls(self) -> list[Space]:
        """Return the control spaces. A search of the white family has no shaping to test, so it has none."""
        if self.spaces[0].family == "white":
            return []
        tuned = self.ledger.choices.get(self._choice_key("trial"), {}).get(BASELINE)
        return control_spaces(dict(self.ledger.operators()[tuned].settings) if tuned else {})

    def _next_space(self, trials: Sequence[Run]) -> Space:
        """The baseline goes first. If settings are searched, it gets every other trial to tune its own."""
        if not trials or (self.baseline.searched and 2 * len(self._in(self.baseline)) <= len(trials)):
            return self.baseline
        return next_space(self.spaces, trials, self.metric, self.settings.search.trials)

    def _owed(self, role: Role, new: int) -> int:
        new += len(self._lost(role))
        finished = not new and self._choice_key(role) in self.ledger.choices
        return 0 if finished else new + len(self._unsettled(role))

    def _new(self, role: Role, space: Space) -> Run:
        taken, salt = {run.number for run in self.ledger.of_role(role)}, digest(self.ledger.identity)
        number, earlier = min(set(range(len(taken) + 1)) - taken), self._in(space)
        first = None if earlier or role == "control" else self._first_of(space)
        operator = first or propose(space, earlier, self.metric, derive_seed(salt, space.name))
        # Trials share a seed so that its luck cancels between them. Only an operator's repeats get new seeds.
        seed = derive_seed(salt, "trial", sum(str(run.operator) == str(operator) for run in self._explored()))
        proposal = Proposal(role, number, space.name, space.values(operator) | dict(operator.settings), seed)
        self.ledger.proposals.append(proposal)
        self.ledger.save()
        return self._run(proposal)

    def _first_of(self, space: Space) -> Operator | None:
        """Return the baseline or a suggested operator, with the searched settings near their usual values."""
        usual = flatten(self.settings.model_dump())
        start = {key: dimension.nearest(usual[key]) for key, dimension in space.settings.items()}
        if space is self.baseline:
            return space.operator(start)
        suggested = suggest(space, self.settings.recipe)
        return suggested and suggested.with_settings(start)

    def _run(self, proposal: Proposal) -> Run:
        role, number, group = proposal.role, proposal.number, proposal.group
        space = next(s for s in [self.baseline, *self.spaces, *self._controls] if s.name == group)
        operator = space.operator(proposal.values)
        spec = operator.text_at(space.size)
        # The baseline may be an operator of a searched family, with a table from other data or older code.
        if group == BASELINE and operator.table and any(s.family == space.family for s in self.spaces):
            spec += f" #{operator.table.fingerprint}"
        alias = "" if spec == str(operator) else spec
        return Run(proposal.name, role, group, number, operator, proposal.seed, alias=alias)

    def _lost(self, role: Role) -> list[Run]:
        """Return the runs whose files are gone, as they were first proposed."""
        proposals = [p for p in self.ledger.proposals if p.role == role and p.name not in self.ledger.runs]
        return list(map(self._run, proposals))

    def _in(self, space: Space) -> list[Run]:
        return [run for run in self._explored() if run.group == space.name]

    def _explored(self) -> list[Run]:
        return self.ledger.of_role("trial") + self.ledger.of_role("control")

    def _unsettled(self, role: Role) -> list[Run]:
        return [run for run in self.ledger.of_role(role) if not run.settled]

    def _choice_key(self, role: Role) -> str:
        return f"{len(self.ledger.of_role(role))} {role}s"


def _why_no_candidate(trials: Sequence[Run], metric: str) -> str:
    lost = [run for run in trials if run.state != "complete"]
    if not lost:
        return "every trial was the baseline itself: widen the space."
    states = " and ".join(f"{count} {state}" for state, count in Counter(run.state for run in lost).items())
    remedy = " Lower train.lr." if lost[-1].state == "diverged" and metric != SCORE else ""
    return f"no trial but the baseline can be confirmed: {states}. The last: {lost[-1].error}.{remedy}"
