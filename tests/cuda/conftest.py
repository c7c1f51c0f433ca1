from pathlib import Path

import pytest
import torch
from gpus import RealGpu, StandInGpu


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cuda)


@pytest.fixture(scope="session", autouse=True)
def gpu():
    return RealGpu() if torch.cuda.is_available() else StandInGpu()


@pytest.fixture
def stand_in(gpu):
    if gpu.is_real:
        pytest.skip("only the stand-in can observe this")
    return gpu
