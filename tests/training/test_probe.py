"""The probe's work on a card. The CPU computes, and torch's memory counters are given a card's figures."""

from dataclasses import replace

import pytest
import torch

from freqdiff.commands.forecast import Forecast
from freqdiff.commands.prepared import Prepared
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.pool import Pool
from freqdiff.training import probe
from freqdiff.training.protocol import Protocol
from tests.support import tiny_settings

GIB = 2**30


@pytest.fixture
def placed(digits, inception_weights, monkeypatch, tmp_path):
    def placed(trial_gib, compile_problem=None):
        """Return the placement after a probe on a card of 24 GiB."""
        settings = tiny_settings(run__device="auto", run__cores=None)
        prepared = Prepared(Protocol(digits, settings, "cpu"), lambda: inception_weights)
        pool = Pool(Placement([Node(4, 1)], settings.run), settings.train.batch, tmp_path / "log")

        def peak():
            if (needed := trial_gib / pool.placement.settings.micro_batches) > 24:
                raise RuntimeError("Triton Error [CUDA]: out of memory")
            return needed * GIB

        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", peak)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 2 * GIB)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (21 * GIB, 24 * GIB))
        monkeypatch.setattr(
            probe, "compile_problem", lambda new_trainer: new_trainer(False) and compile_problem
        )

        def probe_for(placement):
            return replace(prepared.probe(placement), device="cpu")._on_a_card

        assert Forecast(pool, settings, probe_for, lambda split: 0, lambda seeds: [], 0).pace.step > 0
        return pool.placement

    return placed


@pytest.mark.parametrize(("trial_gib", "trials", "parts"), [(2, 4, 1), (6, 3, 1), (15, 1, 1), (60, 1, 4)])
def test_trials_are_sized_from_measured_memory(placed, trial_gib, trials, parts):
    placement = placed(trial_gib)
    assert (placement.slots, placement.settings.micro_batches) == (trials, parts)
    assert placement.settings.compile


def test_a_compiler_that_disagrees_is_done_without(placed, capsys):
    assert not placed(2, "the compiled gradients are not finite").settings.compile
    assert "The cause: the compiled gradients are not finite." in capsys.readouterr().err
