"""The kernel tests run on a GPU, and without one in Triton's interpreter (test_interpreter.py)."""

import os

import pytest
import torch
from torch.utils import _pytree as pytree

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.bfloat16
DTYPES = [torch.float16, torch.float32, torch.bfloat16]
CODES = "fp8_e4m3"

runs_kernels = [] if INTERPRETED else [pytest.mark.gpu]
gpu_only = pytest.mark.gpu

if INTERPRETED:
    from tests.kernels import interpreter

    interpreter.mend()


def normal(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def run(op, *args):
    """The kernel's results, which must have the layout that tracing promises."""
    # In this mode new tensors are filled with NaN, so an element left unwritten shows.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        if not INTERPRETED:
            op(*args)  # Triton launches the first call, and we launch those after it.
        results = op.kernel(*args) if INTERPRETED else op(*args)
    finally:
        torch._C._set_deterministic_algorithms(False)
    promised = op(*pytree.tree_map_only(torch.Tensor, _on_meta, args))
    assert pytree.tree_map(_layout, results) == pytree.tree_map(_layout, promised)
    return results


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _layout(tensor):
    if tensor is None:
        return None
    steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return str((tensor.dtype, tensor.shape, steps if tensor.numel() else None))


def widened(args):
    def widen(tensor):
        return tensor.double() if tensor.is_floating_point() and tensor.itemsize > 1 else tensor

    return pytree.tree_map_only(torch.Tensor, widen, args)


def assert_as_accurate(result, baseline, truth):
    """No worse than twice the error of PyTorch in the same dtype, plus one rounding."""
    assert result.shape == truth.shape
    assert torch.equal(result.isnan(), truth.isnan())
    if truth.numel() == 0:
        return
    error, usual = ((t.double() - truth).nan_to_num() for t in (result, baseline))
    rounding = torch.finfo(result.dtype).eps * truth.nan_to_num()
    for order in (2, torch.inf):
        actual, allowed, slack = (t.flatten().norm(order).item() for t in (error, usual, rounding))
        assert actual <= 2 * allowed + slack, f"{order}-norm {actual:.2e}, PyTorch's {allowed:.2e}"


def check(op, *args):
    result = run(op, *args)
    assert_as_accurate(result, op.reference(*args), op.reference(*widened(args)))
    return result


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
