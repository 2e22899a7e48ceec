"""The captured step, with a stand-in that keeps a CUDA graph's rules: a replay repeats the recorded kernels
on the recorded memory with the recorded numbers, and a capture changes nothing and may read nothing back."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from freqdiff import TimeVarying
from freqdiff.training import graph
from freqdiff.training.graph import WARM_UP_STEPS, StepGraph
from tests.training.trainers import AWKWARD, WITH_DROPOUT, compute_in, copy_of_state, losses, new_trainer

STEPS = WARM_UP_STEPS + 4


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.memory_before = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal")
        for tensor in tensors_in((args, kwargs)):
            memory = tensor.untyped_storage()
            if memory.data_ptr() not in self.memory_before:
                self.memory_before[memory.data_ptr()] = memory, memory.clone()
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view:
            # Autograd copies a gradient that something else refers to, so only its memory is kept.
            self.kernels.append((function, args, kwargs or {}, [t.detach() for t in tensors_in(result)]))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.kernels:
            for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
                output.copy_(value)


@contextmanager
def capture(recording, **_):
    with torch.random.fork_rng(devices=[]), recording:
        yield
    for memory, content in recording.memory_before.values():
        memory.copy_(content)


class Stream:
    def wait_stream(self, other):
        """A CPU runs kernels in order, so there is nothing to wait for."""


@pytest.fixture
def graphed(monkeypatch):
    stand_ins = {"CUDAGraph": Recording, "graph": capture, "stream": nullcontext}
    for name, stand_in in (stand_ins | {"Stream": Stream, "current_stream": Stream}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(graph, "_idle_streams", [])

    def graphed(*arguments, **changes):
        trainer = new_trainer(*arguments, **changes)
        trainer.graph = StepGraph()
        return trainer

    return graphed


@pytest.mark.parametrize(
    ("changes", "half"),
    [
        ({"train__optimizer": "adam", "own__unet": WITH_DROPOUT}, None),
        ({"recipe": "spectral", "band__omit": "0.5:0.6", "run__micro_batches": 3}, None),
        ({}, torch.float16),
        ({"data__labels": True, "train__label_dropout": 0.5, "train__flip": True}, None),
        ({"own__network": AWKWARD}, None),
    ],
    ids=["adam with dropout", "muon in parts", "fp16", "labels and flips", "own network"],
)
def test_replayed_steps_follow_eager_ones(graphed, monkeypatch, changes, half):
    compute_in(monkeypatch, half)
    replayed, eager = (build(TimeVarying(-1, 0), **changes) for build in (graphed, new_trainer))
    found = [replayed.step() for _ in range(STEPS)]
    assert replayed.graph.graph.kernels
    assert list(map(float, found)) == pytest.approx(losses(eager, STEPS), rel=1e-3)
    for kind in "weights", "ema_weights":
        ours, theirs = (torch.cat([w.flatten() for w in getattr(t, kind)]) for t in (replayed, eager))
        assert (ours - theirs).abs().mean() < (1e-4 if half else 1e-5)


def test_a_trainer_that_has_captured_its_step_resumes_a_checkpoint(graphed):
    trainer = graphed()
    losses(trainer, STEPS)
    saved = copy_of_state(trainer)
    losses(trainer, 5)
    expected = copy_of_state(trainer)
    trainer.restore(saved)
    losses(trainer, 5)
    torch.testing.assert_close(trainer.state(), expected)


def test_a_graph_dies_with_its_trainer_and_only_then_hands_on_its_stream(graphed):
    first, second = graphed(), graphed()
    losses(first, STEPS)
    stream, step_graph = first.graph.stream, weakref.ref(first.graph)
    assert second.graph.stream is not stream
    gc.disable()
    try:
        del first
        assert step_graph() is None
    finally:
        gc.enable()
    assert graphed().graph.stream is stream
