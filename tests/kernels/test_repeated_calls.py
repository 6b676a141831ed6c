"""A launch that is prepared once serves other tensors, and no tensor that it would misread."""

import gc
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree

from fxsurgery import ops
from fxsurgery.ops.launching import forget_prepared
from tests.kernels.support import (
    CODES,
    DEVICE,
    HALF,
    assert_identical,
    gpu_only,
    normal,
    run,
    runs_kernels,
)

pytestmark = runs_kernels
RESIDUAL = "v1; t0 = add(acc, row0); t1 = add(t0, tile1); return f16 t1"
GATED = "v1; t0 = mul(acc, acc2); return f16 t0"

LAYOUTS = {
    "dense": lambda *shape: normal(*shape),
    "padded": lambda *shape: normal(*shape[:-1], shape[-1] + 16)[..., :-16],
    "unaligned": lambda *shape: normal(torch.Size(shape).numel() + 1)[1:].view(shape),
    "transposed": lambda *shape: normal(*shape[::-1]).permute(*range(len(shape))[::-1]),
    "float32": lambda *shape: normal(*shape, dtype=torch.float32),
}


def codes(tensor):
    return ops.quantize.reference(tensor, None, f"{CODES},token")


CALLS = {
    "attention": lambda t: (ops.attention, t(1, 2, 40, 16), t(1, 1, 24, 16), t(1, 1, 24, 16)),
    "decode": lambda t: (ops.attention, t(2, 1, 16), t(1, 600, 16), t(1, 600, 16), t(600) > 0),
    "rope": lambda t: (ops.rope, t(2, 3, 16), t(3, 16), t(3, 16)),
    "norm": lambda t: (ops.add_rms_norm, t(2, 3, 32), t(2, 3, 32), t(32), 1e-5, "one_plus"),
    "gate": lambda t: (ops.gated_quantize, t(2, 3, 32), t(2, 3, 32), None, "silu", "int8,tensor"),
    "linear": lambda t: (ops.scaled_linear, *codes(t(2, 3, 32)), *codes(t(16, 32)), None, HALF),
    "residual": lambda t: (
        ops.linear_epilogue, t(2, 3, 32), t(16, 32), [t(16), t(2, 3, 16)], RESIDUAL, "triton",
    ),
    "gated": lambda t: (ops.linear_epilogue, t(2, 3, 32), t(32, 32), [], GATED, "triton"),
}  # fmt: skip


def assert_repeats(make, layouts):
    calls = [make(LAYOUTS[name]) for name in layouts for _ in range(2)]
    results = [run(*call) for call in calls]
    for call, result in zip(calls, results, strict=True):
        forget_prepared()
        pytree.tree_map(assert_identical, result, run(*call))


@pytest.mark.parametrize("name", CALLS)
def test_each_call_gives_what_a_first_call_would(name):
    assert_repeats(CALLS[name], LAYOUTS)


@gpu_only
def test_so_does_cutedsl():
    def make(t):
        return *CALLS["residual"](t)[:-1], "cutedsl"

    if reason := ops.linear_epilogue.unfit(*make(normal)[1:]):
        pytest.skip(reason)
    assert_repeats(make, [name for name in LAYOUTS if name != "float32"])


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("name", CALLS)
def test_a_prepared_launch_keeps_no_tensor_alive(name, layout):
    call = CALLS[name](LAYOUTS[layout])
    tensors = filter(torch.is_tensor, pytree.tree_leaves((call, run(*call))))
    watched = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del call, tensors
    gc.collect()
    assert not any(storage() is not None for storage in watched)


@gpu_only
def test_launches_follow_the_current_stream():
    x, side = normal(4096, 4096), torch.cuda.Stream()
    expected = ops.rms_norm(x + 1, None, 1e-5, "one_plus")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        result = ops.rms_norm(x.add_(1), None, 1e-5, "one_plus")
    torch.cuda.synchronize()
    assert_identical(result, expected)


@gpu_only
def test_tritons_profilers_see_every_launch():
    from triton import knobs

    x, seen = torch.randn(4, 64, device=DEVICE), []

    def note(launch):
        seen.append(launch.get()["name"])

    ops.gated(x, x, "silu")
    knobs.runtime.launch_enter_hook.add(note)
    try:
        ops.gated(x, x, "silu")
    finally:
        knobs.runtime.launch_enter_hook.remove(note)
    assert seen == ["rowwise_kernel"]
