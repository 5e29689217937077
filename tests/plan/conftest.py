from copy import deepcopy

import pytest

from sweep.config.compose import Library

COMPOSED = {}


@pytest.fixture(autouse=True)
def compose_the_bundled_files_once(monkeypatch):
    """Hydra takes most of a plan's time, and many tests ask it the same. Users' files are not cached."""
    ask_hydra = Library._ask_hydra

    def remembering(library, overrides):
        if library.user_dir:
            return ask_hydra(library, overrides)
        key = tuple(overrides)
        if key not in COMPOSED:
            COMPOSED[key] = ask_hydra(library, overrides)
        return deepcopy(COMPOSED[key])

    monkeypatch.setattr(Library, "_ask_hydra", remembering)
