import os

import pytest
import torch

# Triton decides on import whether it interprets, so `tests/test_simulated_gpu.py` runs this folder in a new process.
if os.environ.get("TRITON_INTERPRET") != "0":
    collect_ignore_glob = ["*"]


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="every case of the kernels, and not only the core ones")
    parser.addoption("--arch", type=int, default=90, help="the emulated GPU, such as 80 for sm_80")


@pytest.fixture(autouse=True)
def _forget_launches():
    """Each belongs to the GPU that it was first made on."""
    from ifformats.kernels.gpu import tiling

    tiling.forget_launches()


@pytest.fixture
def gpu(request):
    from tests.simulated_gpu.ptxsim import emulate

    torch.use_deterministic_algorithms(True)  # fills new tensors, so that an element that no thread writes shows
    with emulate(request.config.getoption("--arch", 90)) as emulated:
        yield emulated
    torch.use_deterministic_algorithms(False)
