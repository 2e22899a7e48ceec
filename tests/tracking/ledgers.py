"""Ledgers that grow as a search's does, without any training."""

from freqdiff.noise.families import PowerLaw
from freqdiff.tracking.ledger import Ledger, Proposal
from freqdiff.training.records import Report, Run
from tests.stand_ins import scored


def new_ledger(home, name="mine"):
    (ledger := Ledger(home / "searches" / name, {"data": {"name": "digits", "shape": [1, 8, 8]}})).save()
    return ledger


def add_trials(ledger, count, alpha=-0.5, finish=True):
    for number in range(len(ledger.runs), len(ledger.runs) + count):
        ledger.proposals.append(proposal := Proposal("trial", number, "power_law", {"alpha": alpha}, number))
        ledger.save()
        run = Run(proposal.name, "trial", "power_law", number, PowerLaw(alpha), number)
        ledger.put(scored(run, 10 + number) if finish else Report(run))
    return ledger


def scores(folder):
    return {name: run.fid for name, run in Ledger.read(folder).runs.items()}
