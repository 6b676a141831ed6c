import pytest
import torch

# Test processes run side by side, and the tensors are small.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("edge"):
        pytest.importorskip("executorch.exir")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
