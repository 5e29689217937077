"""A user's own class, named with `_target_`."""

import sys
from abc import ABC, abstractmethod

import pytest

from sweep.config.kinds import kind_of
from sweep.core.errors import UsageError
from sweep.core.user_code import code_id


class Base(ABC):
    @abstractmethod
    def greet(self): ...


SOURCE = """\
from test_kinds_base import Base

class Mine(Base):
    def greet(self):
        return "é"

class Other(Mine): ...
class Unfinished(Base): ...
class Unrelated: ...
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "test_kinds_base", sys.modules[__name__])
    monkeypatch.setattr("sweep.core.user_code._loaded", {})  # no other process could load these files

    def write_and_load(target="mine.Mine", source=SOURCE, path="eval/mine.py"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(source if isinstance(source, bytes) else source.encode())
        return kind_of(target, Base, "eval", tmp_path)

    return write_and_load


@pytest.mark.parametrize(
    ("target", "path"),
    [
        ("mine.Mine", "eval/mine.py"),
        ("mine.Mine", "mine.py"),
        ("eval.mine.Mine", "eval/mine.py"),
        ("my-eval.Mine", "eval/my-eval.py"),
    ],
)
def test_the_file_lies_beside_its_yaml_or_at_the_top(load, target, path):
    assert load(target, path=path)().greet() == "é"


def test_a_file_that_is_on_pythons_path_does_not_shadow_itself(load, tmp_path, monkeypatch):
    beside = load(path="mine.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(path="mine.py") is beside
    assert code_id(kind_of("mine.Mine", Base, "eval", None)) == code_id(beside)


def test_an_id_goes_by_the_class_and_the_content_of_its_file(load):
    first = code_id(load())
    assert code_id(load("moved.Mine", path="moved.py")) == first
    assert code_id(load(source="\ufeff" + SOURCE.replace("\n", "\r\n"))) == first
    assert code_id(load("mine.Other")) != first
    edited = load(source=SOURCE.replace("é", "e"))
    assert code_id(edited) != first and edited().greet() == "e"
    assert code_id(Base) is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"target": "Mine"}, "Write FILE.CLASS"),
        ({"target": "mine.py.Mine"}, "without the .py"),
        ({"target": "../mine.Mine"}, "Write FILE.CLASS"),
        ({"target": "absent.Mine"}, r"no file absent\.py in \S+/eval or in"),
        ({"target": "mine.Mien"}, r"mine\.py defines no class Mien\. Did you mean 'Mine'"),
        ({"target": "mine.Unrelated"}, r"Unrelated should be a subclass of \S+\.Base"),
        ({"target": "mine.Unfinished"}, "Unfinished should define greet"),
        ({"source": "x = 1\ndef f(:\n"}, r"mine\.py, line 2: SyntaxError"),
        ({"source": "def f():\n    1 / 0\nf()\n"}, r"mine\.py, line 2: ZeroDivisionError"),
        ({"source": "raise SystemExit(0)"}, r"mine\.py, line 1: SystemExit"),
        ({"source": "\nimport helper_of_mine"}, "line 2: .*helper_of_mine.* must be installed"),
        ({"source": SOURCE.encode("utf-16")}, "not UTF-8"),
        ({"source": "#" * 2**22}, "more than 2 MiB"),
        ({"target": "json.Mine", "path": "eval/json.py"}, r"json\.py has the name of an installed module"),
        ({"target": "time.Mine", "path": "time.py"}, "Rename your file"),
    ],
)
def test_what_is_wrong_is_named(load, given, message):
    with pytest.raises(UsageError, match=f"eval with _target_: .*{message}"):
        load(**given)
