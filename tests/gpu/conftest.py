import pytest

from kvd.memory.devices import arena_type, shared_name
from tests.support import require_gpu


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """The name of cuda:0."""
    require_gpu()
    return shared_name("cuda:0")


@pytest.fixture(scope="session")
def on_gpu(gpu):
    return lambda nbytes, device=gpu: arena_type(device).create(nbytes, device)
