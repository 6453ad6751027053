import os

import pytest
import torch

from kvd.memory.devices import arena_type, shared_name


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """The name of cuda:0."""
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("KVD_REQUIRE_GPU") else pytest.skip)("torch sees no GPU")
    return shared_name("cuda:0")


@pytest.fixture(scope="session")
def on_gpu(gpu):
    return lambda nbytes, device=gpu: arena_type(device).create(nbytes, device)
