import signal

import pytest
from hypothesis import settings

from sweep.cli.main import main
from tests.reference import REFERENCE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the scripts that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _forgive_a_busy_machine(request, monkeypatch):
    """Other tests take this one's CPU, which would make its rows invalid and its points run twice."""
    if not request.node.get_closest_marker("alone"):
        monkeypatch.setattr("sweep.load.judge._NOTICEABLE_S", float("inf"))
        monkeypatch.setattr("sweep.node.process._MAX_WAIT", float("inf"))


@pytest.fixture
def shared_reference():
    if not REFERENCE.is_dir():
        pytest.skip("needs third-party data: set SWEEP_REFERENCE")
    return REFERENCE


@pytest.fixture
def conf(tmp_path):
    """Writes a user's config files, as in conf(exp__mine="..."), and returns their folder."""

    def write(**files):
        for name, text in files.items():
            path = tmp_path / "conf" / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "conf"

    return write


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its exit status, stdout and stderr."""

    def run(*argv):
        status = main(list(map(str, argv)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback and an empty cache, for this process and its children."""
    from huggingface_hub import constants

    from tests.serve.hub import Hub

    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        # The library reads its variables once, as it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
