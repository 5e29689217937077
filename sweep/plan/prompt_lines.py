"""Turns one record of a prompt file into a request.

A record is an OpenAI request, a line of a batch file, or a line of a data set that vLLM's or SGLang's own
client reads. docs/requests.md lists the forms.
"""

import base64
import mimetypes
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from sweep.plan.json_records import MAX_BYTES
from sweep.plan.load_settings import MAX_TOKENS
from sweep.plan.records import convert
from sweep.plan.request_fields import BOOKKEEPING, REQUEST_FIELDS
from sweep.plan.values.prompts import Prompt

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
_USERS = ("human", "user", None)
_CONVERSATIONS = ("conversations", "conversation", "turns")
_PROMPT_KEYS = ("prompt", "messages", *_CONVERSATIONS, "content")
mimetypes.add_type("image/webp", ".webp")  # Python knows it only from 3.13
_MEDIA_KEYS = {"image": "image", "image_files": "image", "video": "video", "audio": "audio"}


class _Part(Struct):
    type: str


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None


class _Turn(Struct, rename={"speaker": "from"}):
    speaker: str | None = None
    role: str | None = None
    value: str | None = None
    content: str | None = None


class _Line(Struct):
    prompt: str | list[int] | None = None
    messages: list[_Message] | None = None
    conversations: list[_Turn] | None = None
    conversation: list[_Turn] | None = None
    turns: list[str] | None = None
    content: str | list[_Part] | None = None
    image: str | list[str] | None = None
    image_files: str | list[str] | None = None
    video: str | None = None
    audio: str | None = None
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    extra_body: dict[str, Any] | None = None


def read_line(record: Any, folder: Path) -> tuple[Prompt | None, list[str]]:
    """Returns the request and the keys that were not used, or raises ValueError.

    The request is None for a conversation with no user turn. The published ShareGPT files have many of those.
    """
    rest = _request_in(record)
    source = next((key for key in _PROMPT_KEYS if rest.get(key)), None)
    line = convert({key: rest[key] for key in rest if key == source or key not in _PROMPT_KEYS}, _Line)
    if source is None:
        if not rest.keys().isdisjoint(_CONVERSATIONS):
            return None, []
        raise ValueError("it needs a 'prompt', 'messages' or 'conversations' that is not empty")
    written, fields = rest.pop(source), _take_fields(rest, line)
    text, turns = None, None
    if source == "messages":
        if all(message.keys() == {"role", "content"} and _is_text(message) for message in written):
            turns = tuple((message["role"], message["content"]) for message in written)
        else:
            fields["messages"] = written
    elif isinstance(line.prompt, list):
        fields["prompt"] = line.prompt
    elif isinstance(line.content, list):
        fields["messages"] = [{"role": "user", "content": [_part(part, folder) for part in written]}]
    elif question := line.prompt or _first_question(line):
        text, turns = (question, None) if line.prompt else (None, (("user", question),))
        if media := _take_media(rest, folder):
            fields["messages"] = [{"role": "user", "content": [{"type": "text", "text": question}, *media]}]
    else:
        return None, []
    try:
        msgspec.json.encode((text, turns, fields))
    except UnicodeEncodeError:  # JSON can escape half of a surrogate pair, which no tokenizer accepts
        raise ValueError("its text has half of a Unicode character (a lone surrogate)") from None
    has_later_turns = source in _CONVERSATIONS and len(written) > 1
    unused = [*rest, f"the other turns of {source}"] if has_later_turns else list(rest)
    return Prompt(text, turns or (), line.max_tokens, fields=fields or None), unused


def _request_in(record: Any) -> dict[str, Any]:
    """Opens a batch file's `body`, and leaves out nulls, which stand for absent keys in exported tables."""
    request = convert(record, dict[str, Any])
    if isinstance(request.get("body"), dict) and not any(request.get(key) for key in _PROMPT_KEYS):
        request |= request.pop("body")
    return {key: value for key, value in request.items() if value is not None}


def _take_fields(rest: dict[str, Any], line: _Line) -> dict[str, Any]:
    known = [
        key for key in rest if key in REQUEST_FIELDS and isinstance(rest[key], BOOKKEEPING.get(key, object))
    ]
    fields = {key: rest.pop(key) for key in known}
    fields |= {key: getattr(line, key) for key in ("n", "max_completion_tokens") if key in fields}
    fields |= rest.pop("extra_body", {})
    rest.pop("max_tokens", None)
    if rest.get("stream") is True:
        del rest["stream"]
    if line.output_tokens and not (line.max_tokens or line.max_completion_tokens):
        fields["max_tokens"] = line.output_tokens
        del rest["output_tokens"]
    return fields


def _is_text(message: dict[str, Any]) -> bool:
    return isinstance(message["content"], str)


def _first_question(line: _Line) -> str | None:
    turns = line.conversations or line.conversation or ()
    asked = [turn.value or turn.content for turn in turns if (turn.speaker or turn.role) in _USERS]
    return next((str(text) for text in (*asked, *(line.turns or ()), line.content) if text), None)


def _take_media(rest: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    named = [(kind, rest.pop(key)) for key, kind in _MEDIA_KEYS.items() if rest.get(key)]
    listed = [(kind, [names] if isinstance(names, str) else names) for kind, names in named]
    return [_media_part(kind, name, folder) for kind, names in listed for name in names]


def _part(part: dict[str, Any], folder: Path) -> dict[str, Any]:
    """vLLM's image data set may name a file where the API wants a URL."""
    image = part.get("image") or part.get("image_url")
    details = dict(image) if isinstance(image, dict) else {"url": image}
    if not isinstance(name := details.pop("url", None), str):
        return part
    return {"type": "image_url", "image_url": _media_part("image", name, folder)["image_url"] | details}


def _media_part(kind: str, name: str, folder: Path) -> dict[str, Any]:
    """A file goes into the request itself, because the server may not see this disk."""
    url = name
    if not name.startswith(("http://", "https://", "data:")):
        given = Path(name.removeprefix("file://"))
        path = folder / given if (folder / given).exists() else given
        media_type = mimetypes.guess_type(path)[0] or ""
        if not (path.is_file() and media_type.startswith(kind) and path.stat().st_size <= MAX_BYTES):
            raise ValueError(f"there is no {kind} file '{name}' in {folder} or in the current folder")
        url = f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
