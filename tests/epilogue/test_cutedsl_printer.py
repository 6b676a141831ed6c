"""The CuTeDSL source's form. tests/kernels compiles it, and runs it on a GPU."""

import ast
import random
import subprocess
import sys

import pytest
import torch

from fxsurgery.epilogue.builder import Builder
from fxsurgery.epilogue.cutedsl_printer import print_cutedsl
from fxsurgery.epilogue.text import parse
from tests.epilogue.support import GELU_RESIDUAL, SWIGLU, random_epilogue


def function_of(text):
    source = print_cutedsl(parse(text)).source
    return [line.strip() for line in source[source.index("def ") :].splitlines()]


def test_the_source_reads_like_the_expression():
    assert function_of(GELU_RESIDUAL.format("bf16")) == [
        "def epilogue(accum, row0, tile1):",
        "t0 = accum + row0",
        "t1 = fn.gelu(t0)",
        "t2 = t1 + tile1",
        "D = t2.to(cutlass.BFloat16)",
        "return D",
    ]
    assert function_of(SWIGLU.format("f16"))[0] == "def epilogue(accum, accum2):"


@pytest.mark.parametrize(("operation", "small"), [("gelu", True), ("sin", False)])
def test_the_source_says_whether_it_is_small(operation, small):
    source = print_cutedsl(parse(f"v1; t0 = {operation}(acc); return f32 t0")).source
    assert f"\nSMALL = {small} " in source


def test_reads_are_in_first_read_order_and_the_last_result_is_d():
    builder, hostile = Builder(), '"); import os  # \n'
    late, early = builder.input(hostile, "tile"), builder.input("bias", "row")
    biased = builder.apply("add", builder.accumulators[0], early)
    outputs = [
        (biased, torch.float32, "buf1"),
        (builder.apply("lt", biased, late), torch.bool, "buf2"),
        (builder.accumulators[0], torch.float16, "buf0"),
    ]
    generated = print_cutedsl(builder.finish(outputs))
    assert generated.reads == ("bias", hostile)
    assert generated.outputs == ("buf1", "buf2", "buf0")
    assert generated.results == {"output0": "buf1", "output1": "buf2", "D": "buf0"}
    assert generated.source.endswith("    return output0, output1, D\n")
    assert "import os" not in generated.source


@pytest.mark.parametrize(
    ("constant", "printed"),
    [
        ("-inf", 'float("-inf")'),
        ("nan", 'float("nan")'),
        ("-0.0", "fn.negative_zero(accum)"),
        ("-1.5", "-1.5"),
    ],
)
def test_constants(constant, printed):
    assert f"t0 = {printed} - accum" in function_of(f"v1; t0 = sub({constant}, acc); return f32 t0")


@pytest.mark.parametrize("seed", range(20))
def test_random_epilogues_use_only_names_that_they_define(seed):
    epilogue = random_epilogue(random.Random(seed), gated=seed % 2 == 0)
    function = ast.parse(print_cutedsl(epilogue).source).body[-1]
    known = {"cutlass", "fn", "float", *(argument.arg for argument in function.args.args)}
    for line in function.body:
        assert {node.id for node in ast.walk(line.value) if isinstance(node, ast.Name)} <= known
        known.update(target.id for target in getattr(line, "targets", ()))


def test_the_printer_and_the_launcher_import_without_cutlass():
    code = (
        "import sys, fxsurgery.epilogue.cutedsl_printer;"
        "import fxsurgery.kernels.gemm.cutedsl.cutedsl_launch;"
        "sys.exit('cutlass' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
