import pytest
import torch

from fxsurgery.ops.launching import forget_prepared

# Test processes run side by side, and the tensors are small.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("edge"):
        pytest.importorskip("executorch.exir")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    forget_prepared()  # Tests pretend to other GPUs, and a prepared launch would remember.
