from tests.cluster.conftest import network

__all__ = ["network"]
