import os

import pytest
import torch

# Parallel test processes share the cores.
torch.set_num_threads(
    max(1, torch.get_num_threads() // int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1")))
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _isolated():
    """The same random numbers in any order, and no GPU memory kept from other test processes."""
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
