import itertools
from contextlib import ExitStack

import pytest

from tests.containers.nodes import FreshNode
from tests.containers.registry import Registry


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as running:
        yield running


@pytest.fixture(params=["podman", "docker", "enroot"])
def tool(request):
    return request.param


@pytest.fixture
def new_node(tool, tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:

        def make(registry, cache=None):
            return stack.enter_context(FreshNode(tool, tmp_path / f"node{next(numbers)}", registry, cache))

        yield make
