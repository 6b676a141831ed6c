"""Faults that the example's values hide, and right rewrites that other values must not spoil."""

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from tests.verify.planted import with_kernel

HALF_MAX = 65504.0
IDS = torch.arange(2, 14).reshape(3, 4)
TABLE = torch.randn(14, 8)


def verdict_on(old, new, *inputs, before=lambda *inputs: inputs):
    """Replace ``old`` by ``new``, behind a part of the model that makes their inputs."""
    s = fxs.Surgery(lambda *given: old(*before(*given)), inputs)
    assert len(s.apply(fxs.rule(pattern=old)(new)).sites) == 1
    (verdict,) = s.verify().verdicts
    assert not any("cannot run" in note for note in verdict.notes), verdict.notes
    return verdict


def floored(x):
    return x.div(4, rounding_mode="floor")


def truncated(x):
    return x.div(4, rounding_mode="trunc")


@pytest.mark.parametrize(
    ("old", "new", "example", "probe"),
    [
        (floored, truncated, IDS, "negative"),
        (floored, truncated, torch.tensor(7), "negative"),
        (floored, truncated, torch.rand(3, 4) * 20, "negative"),
        (floored, with_kernel(floored, truncated), IDS.int(), "negative"),
        (lambda x: x % 4, lambda x: x.fmod(4), IDS, "negative"),
        (lambda x: x * 2, lambda x: x.short().char().long() * 2, IDS, "large"),
        (lambda x: x.cumsum(1), lambda x: x * torch.arange(1, 5), torch.ones_like(IDS), "fresh"),
        (lambda x: x * 2**58 + 1, lambda x: x * 2**58 + 2, IDS, "real"),
    ],
    ids=["trunc", "scalar", "floats", "kernel", "fmod", "narrowed", "mask of ones", "low digits"],
)
def test_integers_and_signs_vary(old, new, example, probe):
    verdict = verdict_on(old, new, example)
    assert verdict.status == "failed" and f"on {probe}" in verdict.reason


@pytest.mark.parametrize(
    ("old", "new", "example", "before"),
    [
        (floored, lambda x: x >> 2, IDS, lambda x: (x,)),
        (floored, truncated, IDS - 7, lambda x: (x.abs(),)),
        (floored, truncated, torch.randn(9, 9), lambda x: (x.argmax(-1) + 1,)),
        (lambda m: (1 - m) * -9.0, lambda m: (m == 0) * -9.0, IDS % 2, lambda m: (m,)),
        (lambda x: x.log() * 2, lambda x: (x * x).log(), torch.rand(3, 4), lambda x: (x,)),
    ],
    ids=["shift", "of abs", "of argmax", "mask", "logarithm"],
)
def test_a_value_keeps_the_range_that_its_maker_gives_it(old, new, example, before):
    verdict = verdict_on(old, new, example, before=before)
    assert verdict.ok and "fresh random values" in verdict.tried, verdict


def test_token_ids_do_not_turn_negative():
    s = fxs.Surgery(lambda table, ids: (F.embedding(ids, table), floored(ids)), (TABLE, IDS))
    s.apply(fxs.rule(pattern=floored)(truncated))
    s.verify().raise_if_failed(strict=True)


@pytest.mark.parametrize(
    ("old", "new", "example"),
    [
        (lambda t, i: F.embedding(i, t), lambda t, i: t[i], IDS),
        (lambda t, i: t[i.flip(0, 1) + i - 2], lambda t, i: t[i - 2 + i.flip(0, 1)] * 1, IDS),
        (lambda t, i: t[i.long()], lambda t, i: F.embedding(i.long(), t), IDS.float()),
        (lambda t, i: t[:3, :4] * (9 // i), lambda t, i: (9 // i) * t[:3, :4] * 1, IDS * 2 - 15),
    ],
    ids=["direct", "computed", "from floats", "divisor"],
)
def test_indices_and_divisors_stay_valid(old, new, example):
    verdict = verdict_on(old, new, TABLE, example)
    assert verdict.ok and "large values" in verdict.tried, verdict


def test_indices_vary_within_their_range():
    verdict = verdict_on(
        lambda t, i: F.embedding(i, t), lambda t, i: t.clone(), TABLE, torch.arange(14)
    )
    assert "on fresh random values" in verdict.reason


def saturated_sum(a, b):
    return (a + b).clamp(-HALF_MAX, HALF_MAX)


def narrowed(x):
    return x.float().clamp(-HALF_MAX, HALF_MAX).half()


@pytest.mark.parametrize(
    ("old", "new", "dtype", "probe"),
    [
        (saturated_sum, lambda a, b: a + b, torch.float16, "values up to"),
        (saturated_sum, with_kernel(saturated_sum, torch.add), torch.float16, "values up to"),
        (narrowed, lambda x: x.half(), torch.float32, "values up to"),
        (narrowed, lambda x: x.half(), torch.bfloat16, "values up to"),
        (lambda x: x.clamp(-448, 448), lambda x: x.clone(), torch.float16, "values up to"),
        (lambda x: x.clamp(max=2e4), lambda x: x.clone(), torch.float32, "values up to"),
        (lambda x: x.clamp(-HALF_MAX, HALF_MAX), lambda x: x.clone(), torch.float16, "infinite"),
        (lambda x: x.nan_to_num(), lambda x: x.clone(), torch.float32, "infinite"),
    ],
    ids=["sum", "kernel", "from f32", "from bf16", "FP8's", "far", "of infinity", "nan_to_num"],
)
def test_a_removed_clamp_is_caught_however_wide(old, new, dtype, probe, tmp_path):
    verdict = verdict_on(old, new, *torch.randn(old.__code__.co_argcount, 3, 4).to(dtype))
    assert verdict.status == "failed" and f"on {probe}" in verdict.reason
    script = verdict.write_script(tmp_path / "bug.py")
    with pytest.raises(AssertionError, match=r"misplaced|error is over"):
        exec(compile(script.read_text(), script, "exec"), {"__file__": str(script)})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (saturated_sum, lambda a, b: F.hardtanh(a.float() + b, -HALF_MAX, HALF_MAX).half()),
        (lambda a, b: a + b, saturated_sum),
    ],
    ids=["respelled", "added"],
)
def test_a_clamp_that_is_kept_or_only_stops_overflow_passes(old, new):
    verdict = verdict_on(old, new, *torch.randn(2, 3, 4).half())
    assert verdict.ok and any(tried.startswith("values up to") for tried in verdict.tried), verdict


def test_values_that_neither_side_takes_are_no_fault():
    def old(x):
        return torch.linalg.cholesky(x @ x.T + torch.eye(8) / 1000)

    s = fxs.Surgery(old, torch.randn(8, 2))
    s.replace([node for node in s.program.graph.nodes if node.op == "call_function"], old)
    (verdict,) = s.verify().verdicts
    assert verdict.ok and "the old side cannot run" in verdict.notes[0], verdict
