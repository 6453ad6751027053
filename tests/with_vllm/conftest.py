import pytest

from tests.support import eventually, holds_nothing
from tests.with_vllm.simulated import SimulatedEngine, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(model, daemon):
    """Makes engines. Afterwards, all their blocks must come back long before a lease could end."""
    engines = []

    def make(*arguments, model=model, daemon=daemon, **options):
        engines.append(SimulatedEngine(model, daemon, *arguments, **options))
        return engines[-1]

    yield make
    try:
        for made in reversed(engines):
            made.settle()
        eventually(lambda: holds_nothing(daemon))
    finally:
        for made in engines:
            made.shutdown()
