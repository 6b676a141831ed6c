import gc
import signal

import pytest
import torch

from fxsurgery.ops.launching import forget_prepared

# Test processes run side by side, and the tensors are small.
torch.set_num_threads(1)
# A shell starts a job in the background with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Collecting after tracing takes a tenth of the time, but a shared GPU needs its memory back soon.
if not torch.cuda.is_available():
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("edge"):
        pytest.importorskip("executorch.exir")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # Test processes share the GPU.
    forget_prepared()  # Tests pretend to other GPUs, and a prepared launch would remember.
