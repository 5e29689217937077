from tests.load.conftest import command, serve, sweep, words  # noqa: F401
