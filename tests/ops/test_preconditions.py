import pytest
import torch

from fxsurgery import ops

FP8, TOKEN = torch.float8_e4m3fn, "fp8_e4m3,token"


def t(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


Q, X, CODES = t(2, 4, 5, 8), t(3, 16), t(3, 16, dtype=FP8)
UNFIT = [
    ("attention", (Q.double(),) * 3, "float64"),
    ("attention", (Q, Q, Q.half()), "float16"),
    ("attention", (t(5, 257),) * 3, "head size 257"),
    ("attention", (Q, Q[0], Q[0]), "one rank"),
    ("attention", (Q, Q[:, :3], Q[:, :3]), "not a multiple"),
    ("attention", (Q, Q, Q[:, :, :2]), "differ in heads or length"),
    ("attention", (Q[:1], Q, Q), "batch sizes"),
    ("attention", (Q, Q, Q, t(5, 4)), "does not broadcast"),
    ("attention", (Q, Q, Q, t(5, 5, dtype=torch.int64)), "int64"),
    ("attention", (Q, Q, Q, torch.zeros(5, 5)), "different devices"),
    ("attention", (Q, Q, Q, None, False, float("nan")), "finite"),
    ("quantize", (X, None, "int8,static"), "a scale goes with"),
    ("quantize", (X, t(), TOKEN), "a scale goes with"),
    ("quantize", (X, t(3, 1), "int8,static"), "one number"),
    ("quantize", (X, None, "int8,group128"), "multiple of 128"),
    ("quantize", (t(), None, TOKEN), "no dimensions"),
    ("gated", (X, X, "relu"), "'relu'"),
    ("gated", (X, X[:1], "silu"), "shape"),
    ("gated_quantize", (X, X.half(), None, "silu", TOKEN), "float16"),
    ("silu_and_mul", (t(3, 7), t(3, 15)), "does not split"),
    ("silu_and_mul_quant", (CODES, X, t()), "not [3, 8]"),
    ("static_scaled_fp8_quant", (X, X, t()), "result is torch.float32"),
    ("scaled_linear", (X, t(), CODES, t(), None, torch.half), "not both"),
    ("scaled_linear", (CODES, t(), CODES[:, :8], t(), None, torch.half), "not [N, K]"),
    ("scaled_linear", (CODES, t(3, 2), CODES, t(), None, torch.half), "for each token"),
    ("scaled_linear", (CODES, t(), CODES, t(16), None, torch.half), "weight scale"),
    ("scaled_linear", (CODES, t(), CODES, t(), t(16), torch.half), "bias"),
    ("scaled_linear", (*(t(1, 2**17, dtype=torch.int8), t()) * 2, None, torch.half), "overflow"),
    ("rms_norm", (X.half(), t(16), 1e-6, "after_cast"), "after their cast"),
    ("rms_norm", (t(32769), None, 1e-6, "one_plus"), "at most 32768"),
    ("add_rms_norm", (X, X[0], None, 1e-6, "one_plus"), "residual"),
    ("layer_norm", (X, None, X, 1e-6), "bias has shape"),
    ("rope", (t(5, 7),) * 3, "even"),
    ("rope", (Q.half(), Q, Q), "cos and sin are"),
    ("rope", (Q[:1], Q, Q), "do not broadcast"),
]


@pytest.mark.parametrize(("name", "args", "cause"), UNFIT, ids=[f"{n}-{c}" for n, _, c in UNFIT])
def test_unfit_operands_get_a_reason_and_never_reach_the_kernel(name, args, cause):
    assert cause in getattr(ops, name).unfit(*args)
    with pytest.raises(ops.OperandError, match=f"{name} cannot run"):
        getattr(ops, name).kernel(*args)


def test_a_gpu_that_is_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert "needs compute capability 8.9; this GPU has 8.0" in ops.quantize.unfit(X, None, TOKEN)
    assert ops.quantize.unfit(X, None, "int8,token") is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "needs compute capability 8.0" in ops.attention.unfit(Q, Q, Q)
