"""Run as a program: compile epilogues for sm90 with no GPU, and leave their PTX in a folder.

CuTeDSL reads its target from the environment once, so this cannot share a process with other tests.
"""

import random
import sys
from pathlib import Path
from unittest import mock

import torch

from fxsurgery.epilogue.cutedsl_printer import print_cutedsl
from fxsurgery.epilogue.text import parse
from fxsurgery.kernels.gemm.cutedsl.cutedsl_cache import load_or_compile
from fxsurgery.kernels.gemm.cutedsl.cutedsl_plan import Signature, choose_plan
from tests.epilogue.support import random_epilogue
from tests.kernels.cutedsl_cases import BF16, CASES, F16, F32, every_operation


def epilogues():
    for name in ("gelu", "gated", "every kind and dtype"):
        text, dtype, input_dtypes = CASES[name]
        yield name, parse(text), dtype, input_dtypes
    drawn = random_epilogue(random.Random(0), (BF16, F16, F32, torch.bool), gated=True)
    yield "random", drawn, F16, (F16,) * len(drawn.inputs)
    yield "every operation", every_operation(), BF16, (BF16,) * 3


if __name__ == "__main__":
    for name, epilogue, dtype, input_dtypes in epilogues():
        stored = tuple(output.dtype for output in epilogue.outputs)
        plan = choose_plan(Signature(dtype, epilogue.gated, epilogue.kinds, input_dtypes, stored))
        given = plan, print_cutedsl(epilogue).source
        Path(sys.argv[1], f"{name}.ptx").write_text(load_or_compile(*given).__ptx__)
        with mock.patch("cutlass.cute.compile") as compiler:
            load_or_compile(*given)
        Path(sys.argv[1], f"{name}.compiled again").write_text(str(compiler.call_count))
