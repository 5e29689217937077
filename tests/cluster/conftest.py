import pytest

from tests.cluster.network import Network


@pytest.fixture
def network():
    with Network() as network:
        yield network
