import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_the_kernel_tests_pass_in_the_interpreter():
    # Triton reads the variable on import, and it breaks torch.export: hence a process of its own.
    here = Path(__file__).parent
    names = ("attention", "rowwise", "rope", "scaled_matmul", "repeated_calls", "decode", "experts")
    files = [here / f"test_{name}.py" for name in (*names, "packed", "convolution")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *files],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
