import pytest
import torch

from freqdiff.runtime.crash import Crash


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("a long preamble " * 40 + "Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    ],
)
def test_a_full_card_is_known_in_every_librarys_words(error):
    assert Crash.of(error).cause == "gpu_memory"


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access was encountered", "out of memory"])
def test_other_errors_are_not_taken_for_it(text):
    assert Crash.of(RuntimeError(text)).cause == "other"
