import ctypes

import pytest
import torch

from freqdiff import White
from freqdiff.training import card
from freqdiff.training.card import card_problem, compile_problem, is_out_of_memory
from tests.training.trainers import WITH_DROPOUT, compile_with, compute_in, new_trainer

T4, V100, L4, NEWEST = ("Tesla T4", 75), ("Tesla V100", 70), ("NVIDIA L4", 89), ("NVIDIA Next", 130)
KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


class Driver:
    """The calls of libcuda that need no context."""

    def __init__(self, cards, version, error):
        self.cards, self.version, self.error = cards, version, error

    def cuInit(self, flags):
        return self.error

    def cuDriverGetVersion(self, answer):
        answer._obj.value = self.version

    def cuDeviceGetCount(self, answer):
        answer._obj.value = len(self.cards)

    def cuDeviceGet(self, answer, number):
        answer._obj.value = number

    def cuDeviceGetName(self, answer, length, number):
        answer.value = self.cards[number][0].encode()

    def cuDeviceGetAttribute(self, answer, attribute, number):
        answer._obj.value = divmod(self.cards[number][1], 10)[{75: 0, 76: 1}[attribute]]


@pytest.fixture
def problem_on(monkeypatch, tmp_path):
    def problem_on(cards, driver=13000, error=0, built="13.0", available=True, visible=None):
        for number in range(len(cards)):
            (tmp_path / f"nvidia{number}").touch()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(card, "DEVICE_FILES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: KERNELS)
        with monkeypatch.context() as briefly:
            briefly.setattr(ctypes, "CDLL", lambda name: Driver(cards, driver, error))
            return card_problem()

    return problem_on


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"cards": [T4], "driver": 12020, "available": False}, "only CUDA 12: update the NVIDIA driver"),
        ({"cards": [T4], "built": None, "available": False}, "without CUDA and cannot use the Tesla T4"),
        ({"cards": [V100]}, "no kernels for the Tesla V100 (compute capability 7.0)"),
        ({"cards": [V100], "driver": 12020, "available": False}, "no kernels for the Tesla V100"),
        ({"cards": [T4, V100]}, "hide that card"),
        ({"cards": [T4], "error": 803, "available": False}, "does not start (CUDA error 803)"),
        ({"cards": [T4], "available": False}, "cannot start CUDA"),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(problem_on, machine, words):
    assert words in problem_on(**machine)


@pytest.mark.parametrize(
    "machine",
    [
        {"cards": [T4, L4, NEWEST]},
        {"cards": [], "error": 100, "available": False},
        {"cards": [], "error": 999, "available": False},
        {"cards": [V100], "error": 100, "available": False, "visible": "7"},
        {"cards": [T4], "error": 803, "available": False, "visible": ""},
    ],
)
def test_a_good_absent_or_hidden_card_is_no_problem(problem_on, machine):
    assert problem_on(**machine) is None


def test_a_machine_without_a_driver_is_no_problem(monkeypatch):
    monkeypatch.setattr(card, "DRIVER_LIBRARY", "libabsent.so.1")
    assert card_problem() is None


def problem_with(monkeypatch, backend, *arguments, **changes):
    compile_with(monkeypatch, backend)
    return compile_problem(lambda compiled: new_trainer(*arguments, run__compile=compiled, **changes))


def raising(error):
    def backend(graph, inputs):
        raise error

    return backend


def spoiling_gradient(factor):
    """Right outputs, and a wrong gradient for one early layer, which a zero output layer would hide."""

    def backend(graph, inputs):
        index = next(i for i, value in enumerate(inputs) if value.shape == (8, 3, 3, 3))

        def run(*values):
            values = list(values)
            values[index] = values[index].clone()
            if values[index].requires_grad:
                values[index].register_hook(lambda gradient: factor * gradient)
            return graph(*values)

        return run

    return backend


def spoiling_samples(graph, inputs):
    factor = 1 if torch.is_grad_enabled() else 1.5
    return lambda *values: [factor * output for output in graph(*values)]


def with_other_masks(graph, inputs):
    def run(*values):
        torch.rand(1)
        return graph(*values)

    return run


def test_a_right_compiler_is_no_problem_even_in_fp16(monkeypatch):
    compute_in(monkeypatch, torch.float16)
    changes = {"network__widths": [8, 8], "network__attention": 1, "run__micro_batches": 3}
    assert problem_with(monkeypatch, "aot_eager", **changes) is None


def test_dropout_masks_may_differ(monkeypatch):
    assert problem_with(monkeypatch, with_other_masks, own__unet=WITH_DROPOUT) is None


def test_divergence_is_not_blamed_on_the_compiler(monkeypatch):
    assert problem_with(monkeypatch, "eager", White(gain=1e38)) is None


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (raising(RuntimeError("No C compiler.\nMore.")), "compilation failed (RuntimeError: No C compiler.)"),
        (spoiling_gradient(-1), "gradients differ"),
        (spoiling_gradient(torch.nan), "gradients are not finite"),
        (spoiling_samples, "sampler's outputs differ"),
    ],
)
def test_a_failing_or_wrong_compiler_is_a_problem(monkeypatch, backend, words):
    # At so low a rate, training alone leaves the output layer near zero.
    assert words in problem_with(monkeypatch, backend, train__lr=1e-9)


def test_running_out_of_memory_is_not_the_compilers_problem(monkeypatch):
    with pytest.raises(RuntimeError, match="out of memory"):
        problem_with(monkeypatch, raising(RuntimeError("Triton Error [CUDA]: out of memory")))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("out of resource: shared memory", False),
    ],
)
def test_out_of_memory_is_recognised_behind_a_failed_capture(words, expected):
    error = RuntimeError("operation failed due to a previous error during capture")
    error.__context__ = RuntimeError(words)
    assert is_out_of_memory(error) == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("changes", [{"train__optimizer": "adam"}, {"run__micro_batches": 3}])
def test_this_card_compiles_and_captures_the_step(changes):
    device = torch.device("cuda")
    assert card_problem() is None
    assert compile_problem(lambda on: new_trainer(device=device, run__compile=on, **changes)) is None
