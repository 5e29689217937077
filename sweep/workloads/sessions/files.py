"""Reads the sessions or conversations in a file, a folder or a hub data set, and makes up a rehearsal's."""

import hashlib
import re
from contextlib import suppress
from functools import cache, lru_cache, partial
from os.path import commonprefix
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from sweep.core.errors import UsageError
from sweep.core.files import absolute
from sweep.core.json_records import (
    MAX_BYTES,
    check_count,
    check_size,
    convert,
    in_units,
    read_records,
    refusing_at,
    too_large,
)
from sweep.core.version import __version__
from sweep.model.ids import digest
from sweep.workloads.base import DataFile
from sweep.workloads.lines import BOOKKEEPING, LeftOut, Line, LineReader, NoPrompt, Tokens
from sweep.workloads.messages import INSTRUCTING_ROLES, Message
from sweep.workloads.sessions.recorded import Call, Change, PackedSessions, Session, Stream
from sweep.workloads.sessions.streams import MAX_CALLS, Trace, session_of

MAX_FILE_BYTES = 2**35
_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_HUB_NAME = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*))?/?", re.ASCII)
_SLOW_BYTES = 2**26  # a larger set is read once, and what was read is kept in the cache folder
_Read = tuple[PackedSessions, tuple[str, ...], tuple[str, ...]]  # with the notes, and the models named
_Version = tuple[Path, int, int]  # a file, its size, and when it was changed

_SESSIONS, _TURNS, _TURN_S = 8, 4, 0.2  # of a rehearsal
_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
_LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")


def read_sessions(name: str, cache: Path) -> DataFile:
    """A hub data set that has not been downloaded has no sessions yet."""
    is_on_hub = name.startswith("hf://")
    path = _hub_folder(name, cache) if is_on_hub else absolute(name)
    if is_on_hub and not path.exists():
        note = f"{name} has not been read, because it is not downloaded yet. `stage` or the run does that."
        download = partial(_download, name, cache)
        return DataFile(name, digest(name), PackedSessions((), 0), (note,), download=download)
    versions = tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in _files_in(path))
    return _session_file(name if is_on_hub else str(path), versions, cache)


def _digest_of(sessions: PackedSessions) -> str:
    hasher = hashlib.sha256()
    for packed in sessions.packed:
        hasher.update(packed)
    return hasher.hexdigest()[:16]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.name.lower().endswith(_SUFFIXES))
    return sorted(file for file in found if not any(p[0] == "." for p in file.relative_to(path).parts))


@lru_cache(maxsize=8)  # every cell asks for the same file
def _session_file(name: str, versions: tuple[_Version, ...], cache: Path) -> DataFile:
    is_slow = sum(size for _, size, _ in versions) > _SLOW_BYTES
    sessions, notes, models = _read_once(name, versions, cache) if is_slow else _read(name, versions)
    if not sessions:
        raise UsageError(f"{name} holds no sessions. They are read from {', '.join(_SUFFIXES)} files.")
    return DataFile(name, _digest_of(sessions), sessions, notes, models)


def _read_once(name: str, versions: tuple[_Version, ...], cache: Path) -> _Read:
    kept = cache / "sessions" / f"{digest(__version__, name, repr(versions))}.msgpack"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(kept.read_bytes(), type=_Read)
    read = _read(name, versions)
    with suppress(OSError):  # the site may keep the cache read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(msgspec.msgpack.encode(read))  # a part of it does not decode, so it is read anew
    return read


def _read(name: str, versions: tuple[_Version, ...]) -> _Read:
    paths = [path for path, _, _ in versions]
    reader = _SessionReader(name, check_size(name, paths, MAX_FILE_BYTES))
    for path in paths:
        reader.read(path)
    return reader.finish()


class _SessionReader:
    """Gathers the sessions of a set of files, in the order of their first records."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._packed: list[bytes] = []
        self._calls = self._records = self._early_subagents = 0
        self._left_out, self._models = LeftOut(), set[str]()
        self._open: dict[str, tuple[int, Conversation]] = {}  # by session_id, with its place in `_packed`

    def read(self, path: Path) -> None:
        lines = LineReader(path.parent, prefer_conversation=True)
        for place, written in read_records(path, MAX_FILE_BYTES):
            with refusing_at(path, place):
                record = convert(written, dict[str, Any])
                if "requests" in record:
                    self.add_trace(record)
                else:
                    self._add_line(record, lines)
            self._records += 1
            check_count(self._name, self._records)
        for index, conversation in self._open.values():  # another file may use the same ids for others
            self._packed[index] = self._pack(conversation.session())
        self._open.clear()

    def finish(self) -> _Read:
        notes = self._left_out.notes(self._name)
        if early := self._early_subagents:
            notes.append(
                f"{self._name}: {early} sub-agents come before the main agent's first call and are left out."
            )
        return PackedSessions(self._packed, self._calls), tuple(notes), tuple(sorted(self._models))

    def add_trace(self, record: dict[str, Any]) -> None:
        session, early_subagents = session_of(Trace(record), self._name_of(record))
        self._early_subagents += early_subagents
        self._packed.append(self._pack(session))

    def _add_line(self, record: dict[str, Any], lines: LineReader) -> None:
        try:
            line = lines.read(record)
        except NoPrompt:
            raise ValueError(
                "it needs 'requests' if it is a trace, or else 'messages' or 'conversations'"
            ) from None
        if self._size > MAX_BYTES:  # unlike a trace, the text stays in memory
            raise too_large(self._name, f"{in_units(MAX_BYTES)} of conversations")
        if not (line and is_asked(line)):
            self._left_out.count_empty_record()
            return
        session_id = str(line.rest.get("session_id", ""))
        session_id.encode()  # raises for a name that cannot be stored
        if session_id in self._open:
            self._open[session_id][1].add(line)
        elif session_id:
            self._open[session_id] = (len(self._packed), Conversation(session_id, line))
            self._packed.append(b"")
        else:
            self._packed.append(self._pack(Conversation(self._name_of(record), line).session()))
        for each in (line, *line.later):
            self._left_out.keys.update(key for key in each.rest if key not in ("id", "session_id"))
            self._models.update([each.fields["model"]] if each.fields.get("model") else [])

    def _name_of(self, record: dict[str, Any]) -> str:
        return str(self._records if record.get("id") is None else record["id"])

    def _pack(self, session: Session) -> bytes:
        self._calls += sum(len(stream.calls) for stream in session.streams)
        return msgspec.msgpack.encode(session)


@cache
def made_up_sessions(name: str) -> DataFile:
    """A few short sessions, which a rehearsal plays in place of the real ones."""

    def calls(first_id: int, count: int) -> list[dict[str, Any]]:
        prompts = (list(range(first_id, first_id + 4 + 2 * turn)) for turn in range(count))
        return [
            {"t": turn * _TURN_S, "in": 64 * len(ids) + 10, "out": 8, "hash_ids": ids}
            for turn, ids in enumerate(prompts)
        ]

    requests = calls(0, _TURNS)
    requests.insert(1, {"type": "subagent", "t": _TURN_S / 2, "agent_id": "a", "requests": calls(100, 2)})
    reader = _SessionReader(name, size=0)
    for number in range(_SESSIONS):
        reader.add_trace({"id": f"simulated_{number}", "requests": requests})
    sessions, _, _ = reader.finish()
    return DataFile(name, _digest_of(sessions), sessions)


def _hub_folder(name: str, cache: Path) -> Path:
    """Where the data set is kept. The folder exists only once the download is whole."""
    repository, revision = _hub_parts(name)
    return cache / "sessions" / repository / revision


def _download(name: str, cache: Path) -> None:
    from filelock import FileLock
    from huggingface_hub import HfApi, hf_hub_download

    (repository, revision), folder = _hub_parts(name), _hub_folder(name, cache)
    staging = folder.with_name(f".{folder.name}.partial")  # a second attempt goes on from it
    try:
        with FileLock(f"{staging}.lock"):
            if folder.exists():
                return
            info = HfApi().dataset_info(repository, revision=revision, timeout=30)
            names = [each.rfilename for each in info.siblings or ()]
            files = [file for file in names if file.lower().endswith(_SUFFIXES)]
            # Beside JSON Lines, a plain JSON file only describes the data set.
            for file in [file for file in files if ".jsonl" in file.lower()] or files:
                hf_hub_download(repository, file, repo_type="dataset", revision=info.sha, local_dir=staging)
            if files:
                staging.rename(folder)
    except Exception as error:  # the hub's errors share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UsageError(f"Cannot download {name}: {reason}") from None
    if not files:
        raise UsageError(f"{name} has no JSON or JSON Lines file.")


def _hub_parts(name: str) -> tuple[str, str]:
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise UsageError(f"load.file={name} should look like hf://datasets/OWNER/NAME or NAME@REVISION.")
    return parts[1], parts[2] or "main"


class Conversation:
    """One session. It is one line that is played turn by turn, or several lines that share a `session_id`.

    Adding a line takes the keys that it uses out of the line's `rest`, and raises ValueError if one is wrong.
    """

    def __init__(self, name: str, first: Line) -> None:
        self._name, self._fields = name, _fields_of(first)
        self._calls: list[Call] = []
        self._prompt = bytearray()  # the last call's messages
        pause_s, length = _take_pause(first), _length_of(first)
        *answered, (messages, reply) = _exchanges(first)
        for earlier, recorded in answered:
            self._add(earlier, reply=_text_of(recorded))
        self._add(messages, reply=_text_of(reply), output_tokens=0 if reply else length)
        self._calls[0].pause_s = pause_s
        self._first_length = length
        self._is_turn_by_turn = True
        is_one_request = "session_id" in first.rest and (pause_s or "max_tokens" in first.fields)
        if is_one_request or first.later or first.fields.get("continue_final_message"):
            self._join_the_first_line()
        elif reply and length:
            first.rest["the limit on a reply that was recorded"] = None
        for line in first.later:
            self._add_request(line, follows_on=True)

    def add(self, line: Line) -> None:
        """A later line is a whole request, unless it is in one of AIPerf's forms that hold no history."""
        self._join_the_first_line()
        self._add_request(line, follows_on=line.source in ("turns", "text_input"))
        for later in line.later:
            self._add_request(later, follows_on=True)

    def session(self) -> Session:
        return Session(self._name, [Stream(self._calls)], fields=self._fields)

    def _join_the_first_line(self) -> None:
        """The line turns out to be one request, so the replies in it are its history."""
        if self._is_turn_by_turn:
            self._is_turn_by_turn, pause_s = False, self._calls[0].pause_s
            whole = replace(self._calls[-1], at_s=0, pause_s=pause_s, new_messages=bytes(self._prompt))
            self._calls = [replace(whole, output_tokens=self._first_length)]

    def _add_request(self, line: Line, follows_on: bool) -> None:
        exchanges, fields = _exchanges(line), _fields_of(line)
        messages = b",".join(added for added, _ in exchanges)
        change = Change(messages, fields=None if fields == self._fields else fields)
        if follows_on:
            change.follows_unrecorded_reply = True
        elif messages.startswith(self._prompt + b","):
            change.messages = messages[len(self._prompt) + 1 :]
        else:
            shared = len(commonprefix([messages, bytes(self._prompt)]))  # noqa: RUF071 - these are no paths
            change.repeated_share, self._prompt = shared / len(self._prompt), bytearray()
        reply = _text_of(exchanges[-1][1])
        self._add(change, pause_s=_take_pause(line), reply=reply, output_tokens=_length_of(line))

    def _add(self, new_messages: bytes | Change, **known: Any) -> None:
        if len(self._calls) == MAX_CALLS:
            raise ValueError(f"a session may have at most {MAX_CALLS:,} calls")
        self._calls.append(call := Call(at_s=len(self._calls), new_messages=new_messages, **known))
        self._prompt += b"," + call.change.messages if self._prompt else call.change.messages


def is_asked(line: Line) -> bool:
    """Whether anybody says something that the assistant should answer."""
    return bool(line.prompt) or any(map(_asks, line.messages))


def _asks(message: Message) -> bool:
    return message["role"] not in ("assistant", *INSTRUCTING_ROLES)


def _exchanges(line: Line) -> list[tuple[bytes, Message]]:
    """For each reply, the messages since the last request. A question that has no reply gets an empty one."""
    if isinstance(line.prompt, list):
        raise ValueError("a session is sent as messages, so its prompt cannot be token ids")
    messages = line.messages or [{"role": "user", "content": line.prompt}]
    exchanges: list[tuple[list[Message], Message]] = []
    start, awaits_reply = 0, False
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and awaits_reply:
            exchanges.append((messages[start:index], message))
            start, awaits_reply = index, False
        awaits_reply |= _asks(message)
    if awaits_reply or line.fields.get("continue_final_message"):
        exchanges.append((messages[start:], {}))
    return [(msgspec.json.encode(added)[1:-1], reply) for added, reply in exchanges]


def _text_of(reply: Message) -> str:
    """What the model wrote, to count its tokens."""
    content = reply.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text") or part.get("thinking") or "") for part in content)
    reasoning = reply.get("reasoning_content") or reply.get("reasoning")
    parts = filter(None, (reasoning, content, reply.get("tool_calls"), reply.get("function_call")))
    return "".join(part if isinstance(part, str) else msgspec.json.encode(part).decode() for part in parts)


def _fields_of(line: Line) -> bytes:
    line.rest |= dict.fromkeys(key for key in line.fields if key in BOOKKEEPING)
    unsent = (*BOOKKEEPING, *_LENGTH_FIELDS)
    return msgspec.json.encode({key: value for key, value in line.fields.items() if key not in unsent})


def _length_of(line: Line) -> int:
    """The limit on the reply, or 0 if the line has none."""
    length = next(filter(None, map(line.fields.get, _LENGTH_FIELDS)), line.max_tokens)
    return convert(length, Tokens, "max_tokens") if length else 0


def _take_pause(line: Line) -> float:
    delay = convert(line.rest.pop("delay", 0), _Milliseconds, "delay")
    return delay / 1000 if delay else 0
