"""AOTInductor packages hold our kernels, and run where fxsurgery cannot be imported."""

import time
import zipfile

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.export import checking
from fxsurgery.ir import nodes
from tests.export import support
from tests.support import case_surgery


def rewritten_llama(device, *steps):
    model, (ids,) = fxs.demo.tiny_llama(1)
    length = torch.export.Dim("length", min=2, max=256)
    s = fxs.Surgery(model.to(device), (ids.to(device),), dynamic_shapes=({1: length},))
    for step in (passes.fuse_rope, passes.fuse_rms_norm, *steps):
        assert s.apply(step).sites, step
    return s


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


STEPS = {
    "bf16": [passes.replace_with_triton],
    "fp8": [passes.replace_with_triton, passes.quantize_fp8, passes.fuse_quant],
    "epilogue": [passes.fuse_epilogue, passes.replace_with_triton],
}


@pytest.fixture
def quick_compiler(monkeypatch):
    """Skip what takes long and does not touch the kernels: probing the CPU, optimising the C++."""
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    options = {
        "cpp.vec_isa_ok": True,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "triton.autotune_pointwise": False,
    }
    with config.patch(options):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("steps", STEPS)
def test_a_package_launches_our_kernels(steps, tmp_path, monkeypatch, quick_compiler):
    start, check = time.monotonic(), checking.check

    def say(what):
        print(f"{steps}, {time.monotonic() - start:.0f} s: {what}", flush=True)

    def announced_check(*args, **kwargs):
        say("compiled")
        check(*args, **kwargs)

    monkeypatch.setattr(checking, "check", announced_check)
    s = rewritten_llama("cuda", *STEPS[steps])
    say("rewritten")
    path = s.save(tmp_path / "m.pt2", backend="aotinductor", check=True)
    say("checked in a fresh process")

    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        code = b"".join(archive.read(name) for name in names if name.endswith(".cpp")).decode()
    assert any(name.endswith(".cubin") for name in names)
    for kernel in (
        "attention_kernel",
        "rowwise_kernel",
        "rope_kernel",
        *["linear_epilogue"] * (steps == "epilogue"),
    ):
        assert f"call_{kernel}" in code

    original = fxs.Surgery(s.original).module()
    package = torch._inductor.aoti_load_package(str(path))
    for length in (5, 200):
        ids = torch.randint(256, (2, length), device="cuda")
        with torch.no_grad():
            expected, eager = original(ids), s.module()(ids)
        error, own = relative_error(package(ids), expected), relative_error(eager, expected)
        say(f"length {length}: the package errs by {error:.1e}, the program by {own:.1e}")
        assert error <= 2 * own + 2**-7
    assert nodes.describe(nodes.value_of(s.program.user_inputs[0])) == "i64[2, length]"


@pytest.mark.gpu
def test_a_package_launches_our_convolutions(tmp_path, quick_compiler):
    layers = [
        torch.nn.Conv2d(*each) for each in ((3, 32, 3, 2), (32, 32, 3, 1, 1, 1, 32), (32, 40, 3))
    ]
    model = torch.nn.Sequential(*layers, torch.nn.SiLU()).cuda().bfloat16().eval()
    x, sizes = (
        torch.randn(5, 3, 33, 29).cuda().bfloat16(),
        ({0: torch.export.Dim("batch", max=64)},),
    )
    s = fxs.Surgery(model, x[:2], dynamic_shapes=sizes)
    assert len(s.apply(passes.fuse_epilogue(convolutions=True)).sites) == 3
    package = torch._inductor.aoti_load_package(
        str(s.save(tmp_path / "m.pt2", backend="aotinductor"))
    )
    assert relative_error(package(x), model.double()(x.double())) < 2**-7


def with_a_dynamic_width():
    shapes = ({1: torch.export.Dim("width", max=64)},)
    return fxs.Surgery(lambda x: fxs.ops.gated(x, x, "silu"), (torch.ones(2, 8),), None, shapes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (support.with_a_users_kernel, "kernel of fxsurgery_user::export_tanh.*wrap_triton"),
        (with_a_dynamic_width, r"kernel of fxsurgery::gated would hold only while Eq\(width, 8\)"),
    ],
)
def test_a_kernel_that_cannot_be_packaged_is_refused_by_name(make, message, tmp_path, monkeypatch):
    # Kernels are traced before anything needs a GPU.
    monkeypatch.setattr("fxsurgery.export.portable.with_references", lambda program: program)
    s = make()
    shape = nodes.describe(nodes.value_of(s.program.user_inputs[0]))
    with pytest.raises(fxs.ExportError, match=message):
        s.save(tmp_path / "m.pt2", backend="aotinductor")
    assert nodes.describe(nodes.value_of(s.program.user_inputs[0])) == shape
    assert support.contents(tmp_path) == {}


def test_fp8_is_refused_on_the_cpu(tmp_path):
    with pytest.raises(fxs.ExportError, match="AOTInductor on the CPU has no FP8"):
        case_surgery("swiglu_fp8_divide").save(tmp_path / "m.pt2", backend="aotinductor")


def test_a_position_advances_in_a_package(tmp_path, quick_compiler):
    s = fxs.Surgery(support.Appending().eval(), torch.ones(1))
    path = s.save(tmp_path / "m.pt2", backend="aotinductor")
    support.assert_appends(torch._inductor.aoti_load_package(str(path)))
