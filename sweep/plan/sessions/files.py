"""Reads the sessions in a file, a folder or a hub data set."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

import sweep
from sweep.errors import UsageError
from sweep.paths import absolute
from sweep.plan.json_records import read_records
from sweep.plan.records import convert
from sweep.plan.sessions import hub
from sweep.plan.sessions.conversations import CONVERSATION_KEYS, conversation_of
from sweep.plan.sessions.trace_format import Trace
from sweep.plan.sessions.traces import session_of
from sweep.plan.values.ids import digest
from sweep.plan.values.prompts import PromptFile
from sweep.plan.values.sessions import PackedSessions, Session

MAX_FILE_BYTES = 2**35
_SLOW_BYTES = 2**26  # a larger set is read once, and what was read is kept in the cache folder
_Read = tuple[PackedSessions, dict[str, int]]  # and how much was left out, by the words that say why
_Version = tuple[Path, int, int]  # a file, its size, and when it was changed


def read_sessions(name: str, cache: Path) -> PromptFile:
    """A hub data set that has not been downloaded has no sessions yet."""
    path = hub.folder_of(name, cache) if hub.is_on_hub(name) else absolute(name)
    if hub.is_on_hub(name) and not path.exists():
        note = f"{name} has not been read, because it is not downloaded yet. `stage` or the run does that."
        return PromptFile("sessions", name, digest(name), (), notes=(note,))
    try:
        versions = tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in _files_in(path))
        return _session_file(name if hub.is_on_hub(name) else str(path), versions, cache)
    except OSError as error:
        raise UsageError(f"Cannot read load.file {error.filename or path}: {error.strerror}.") from None


def file_of(name: str, sessions: PackedSessions, notes: tuple[str, ...] = ()) -> PromptFile:
    hasher = hashlib.sha256()
    for packed in sessions.packed:
        hasher.update(packed)
    return PromptFile("sessions", name, hasher.hexdigest()[:16], (), sessions=sessions, notes=notes)


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.name.lower().endswith(hub.SUFFIXES))
    return sorted(file for file in found if not any(p[0] == "." for p in file.relative_to(path).parts))


@lru_cache(maxsize=8)  # every cell asks for the same file
def _session_file(name: str, versions: tuple[_Version, ...], cache: Path) -> PromptFile:
    is_slow = sum(size for _, size, _ in versions) > _SLOW_BYTES
    sessions, left_out = _read_once(versions, cache) if is_slow else _read(versions)
    if not sessions:
        raise UsageError(f"{name} holds no sessions. They are read from {', '.join(hub.SUFFIXES)} files.")
    notes = tuple(f"{name}: {count} {what} and are left out." for what, count in left_out.items() if count)
    return file_of(name, sessions, notes)


def _read_once(versions: tuple[_Version, ...], cache: Path) -> _Read:
    kept = cache / "sessions" / f"{digest(sweep.__version__, repr(versions))}.msgpack"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(kept.read_bytes(), type=_Read)
    read = _read(versions)
    with suppress(OSError):  # the site may keep the cache read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(msgspec.msgpack.encode(read))  # a part of it does not decode, so it is read anew
    return read


def _read(versions: tuple[_Version, ...]) -> _Read:
    left_out = Counter[str]()

    def sessions() -> Iterator[Session]:
        records = ((path, *each) for path, _, _ in versions for each in read_records(path, MAX_FILE_BYTES))
        for number, (path, place, record) in enumerate(records):
            try:
                if session := _session(convert(record, dict[str, Any]), number, left_out):
                    msgspec.msgpack.encode(session)  # so that bad text is refused with its place
                    yield session
            except UnicodeEncodeError:
                raise UsageError(f"{path}, {place}: its text has half of a Unicode character.") from None
            except ValueError as error:
                raise UsageError(f"{path}, {place}: {error}.") from None
            except RecursionError:
                raise UsageError(f"{path}, {place}: this is nested too deeply.") from None

    return PackedSessions.of(sessions()), left_out


def _session(record: dict[str, Any], number: int, left_out: Counter[str]) -> Session | None:
    name = str(number if record.get("id") is None else record["id"])
    if "requests" in record:
        session, subagents = session_of(Trace(record), name)
        left_out["sub-agents come before the main agent's first call"] += subagents
        return session
    if record.keys().isdisjoint(CONVERSATION_KEYS):
        raise ValueError("it needs 'requests' if it is a trace, or else 'messages' or 'conversations'")
    conversation = conversation_of(record, name)
    left_out["conversations have no user turn"] += conversation is None
    return conversation
