"""A training step as one CUDA graph, which the card runs without waiting for Python."""

import gc
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEPS = 3

# cuBLAS keeps a workspace for each stream, and a graph uses its stream's. So living graphs never share a
# stream, and a new graph takes over that of a dead one.
_idle_streams: list[torch.cuda.Stream] = []


class StepGraph:
    """Runs a step a few times, captures it, and replays it from then on. Each call is one real step.

    A replay runs no Python. Whatever differs between steps must be an input or be changed in place.
    The graph's memory is freed with this object, which therefore keeps no reference to the step's owner.
    """

    def __init__(self) -> None:
        self.stream = _idle_streams.pop() if _idle_streams else torch.cuda.Stream()
        weakref.finalize(self, _idle_streams.append, self.stream)
        self.warm_ups = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self.warm_ups < WARM_UP_STEPS:
            return self._warm_up(step, inputs)
        if self.graph is None:
            self.graph = self._capture(step, inputs)
        for static, value in zip(self.inputs, inputs, strict=True):
            static.copy_(value)
        self.graph.replay()
        return self.output.clone()

    def _warm_up(self, step: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        """Do what a capture forbids: compile, tune kernels, plan FFTs and create the optimisers' state."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            # Copies have the layout of the captured inputs, so the capture needs no new FFT plan.
            output = step(*(value.clone() for value in inputs))
        torch.cuda.current_stream().wait_stream(self.stream)
        self.warm_ups += 1
        return output

    def _capture(self, step: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        gc.collect()  # Destroying an earlier trial's graph during the capture would spoil it.
        graph, self.inputs = torch.cuda.CUDAGraph(), [value.clone() for value in inputs]
        # The outer context restores the current stream, which a failed capture does not.
        with (
            torch.cuda.stream(self.stream),
            torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
        ):
            self.output = step(*self.inputs)
        return graph
