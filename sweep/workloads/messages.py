"""Turns a data set's turns and tools into OpenAI's messages and tools, as vLLM and SGLang accept them.

Whatever is in OpenAI's form already stays as it was written. Each function raises ValueError, with the place,
for what it cannot read.
"""

import base64
import json
import mimetypes
import re
from pathlib import Path
from typing import Any

from sweep.core.json_records import MAX_BYTES, MAX_RECORD_BYTES, convert, in_units

Message = dict[str, Any]
Part = dict[str, Any]

INSTRUCTING_ROLES = ("system", "developer", "root", "latest_reminder")  # the last two are SGLang's
_ROLES = {
    **{role: role for role in (*INSTRUCTING_ROLES, "function")},
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_IN_PLACE_OF_CONTENT = ("tool_calls", "function_call", "reasoning", "reasoning_content", "refusal", "tools")
_MESSAGE_KEYS = frozenset({*_IN_PLACE_OF_CONTENT, "name", "tool_call_id", "task", "phase", "prefix"})

_MEDIA_PARTS = {"input_image": "image"} | {
    spelling: kind for kind in ("image", "video", "audio") for spelling in (kind, f"{kind}_url")
}
_OTHER_PARTS = frozenset(
    {"input_audio", "file", "refusal", "thinking", "reasoning", "tool_reference"}
    | {"image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"}
)
_PLACEHOLDER = re.compile(r"<(image|video|audio)>")
mimetypes.add_type("image/webp", ".webp")  # Python knows it only from 3.13


class MediaFiles:
    """The images, videos and sounds that one file's records name.

    Each goes into its request, because the server may not see this disk.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._bytes_read = folder, 0

    def part(self, kind: str, name: str) -> Part:
        is_url = name.startswith(("http://", "https://", "data:"))
        return {"type": f"{kind}_url", f"{kind}_url": {"url": name if is_url else self._data_url(kind, name)}}

    def _data_url(self, kind: str, name: str) -> str:
        given = Path(name.removeprefix("file://"))
        media_type = mimetypes.guess_type(given)[0] or ""
        places = (self._folder / given, given) if media_type.startswith(kind) else ()
        path = next(filter(Path.is_file, places), None)
        if path is None:
            raise ValueError(
                f"there is no {kind} file '{name:.200}' in {self._folder} or in the current folder"
            )
        size = path.stat().st_size
        if size > MAX_RECORD_BYTES:
            raise ValueError(f"{path} holds more than {in_units(MAX_RECORD_BYTES)}, which is the limit")
        self._bytes_read += size * 4 // 3
        if self._bytes_read > MAX_BYTES:
            raise ValueError(f"the media so far take more than {in_units(MAX_BYTES)}, which is the limit")
        return f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"


class MessageReader:
    """Reads the turns under one `key` of a record. `listed` holds the media that the record lists apart."""

    def __init__(self, key: str, media: MediaFiles, listed: list[tuple[str, str]]) -> None:
        self._key, self._media, self._listed = key, media, listed
        self.unused: set[str] = set()
        self._messages: list[Message] = []
        self._unanswered: list[str] = []  # the ids of tool calls
        self._tool_calls = 0

    def read(self, turns: list[dict[str, Any]]) -> list[Message]:
        # SGLang's custom data set names no roles: the user and the assistant take turns.
        alternate = self._key != "messages" and not any(turn.get(key) for turn in turns for key in ROLE_KEYS)
        for index, turn in enumerate(turns):
            try:
                self._add(("user", "assistant")[index % 2] if alternate else _role_of(turn), turn)
            except ValueError as error:
                raise ValueError(f"{self._key}[{index}] {error}") from None
        question = next((message for message in self._messages if message["role"] == "user"), None)
        if question and self._listed:
            media = [self._media.part(kind, name) for kind, name in self._listed]
            question["content"] = [*_as_parts(question["content"]), *media]
        return self._messages

    def _add(self, role: str, turn: dict[str, Any]) -> None:
        source = next((key for key in _CONTENT_KEYS if turn.get(key) is not None), None)
        message: Message = {}
        for key, value in turn.items():  # in their order, which counts in the file's digest
            if key in ROLE_KEYS:
                message["role"] = role
            elif key == (source or "content"):
                message["content"] = value
            elif value is not None and key in _MESSAGE_KEYS:
                message[key] = value
            elif value is not None:
                self.unused.add(f"{self._key}[].{key}")
        message["role"] = role
        if source is None and (role == "user" or not any(map(message.get, _IN_PLACE_OF_CONTENT))):
            raise ValueError("has no 'content', 'value' or 'text'")
        if role == "tool_call":
            self._add_tool_calls(message["content"] if source else message.get("tool_calls"))
        elif role == "tool":
            self._add_tool_results(message)
        else:
            if source:
                message["content"] = self._content(message["content"])
            if "tool_calls" in message:
                self._unanswered = []
                message["tool_calls"] = self._calls_in(message["tool_calls"])
                if not message["tool_calls"]:
                    del message["tool_calls"]
            self._messages.append(message)

    def _add_tool_calls(self, written: Any) -> None:
        """A data set gives calls a turn of their own. OpenAI puts them in the assistant's message."""
        if not (self._messages and self._messages[-1]["role"] == "assistant"):
            self._messages.append({"role": "assistant", "content": None})
            self._unanswered = []
        calls = self._calls_in(written)
        if not (calls and all("function" in call for call in calls)):
            raise ValueError("should be a tool call, with a 'name' and 'arguments'")
        self._messages[-1].setdefault("tool_calls", []).extend(calls)

    def _calls_in(self, written: Any) -> list[dict[str, Any]]:
        calls = _mappings_in(written, "has a tool call that")
        for index, call in enumerate(calls):
            function = call.get("function", call)
            if not (isinstance(function, dict) and "name" in function):
                continue
            self._tool_calls += 1
            arguments = function.get("arguments", function.get("parameters", {}))
            call_id = call.get("id") or f"call{self._tool_calls:05}"  # Mistral's templates want 9 characters
            calls[index] = (call if "function" in call else {}) | {
                "id": call_id,
                "type": "function",
                "function": {"name": function["name"], "arguments": _as_text(arguments)},
            }
            self._unanswered.append(call_id)
        return calls

    def _add_tool_results(self, message: Message) -> None:
        content = message.get("content")
        is_parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
        message["content"] = self._content(content) if is_parts else _as_text(content)
        if "tool_call_id" in message or not self._unanswered:
            self._unanswered = [each for each in self._unanswered if each != message.get("tool_call_id")]
            self._messages.append(message)
            return
        for result in _one_for_each(message["content"], len(self._unanswered)):
            self._messages.append(message | {"content": result, "tool_call_id": self._unanswered.pop(0)})

    def _content(self, written: Any) -> str | list[Part]:
        if isinstance(written, str):
            return self._with_media(written) if self._listed and _PLACEHOLDER.search(written) else written
        return [self._part(part) for part in convert(written, str | list[str | Part], "content")]

    def _with_media(self, text: str) -> list[Part]:
        """LLaVA and LLaMA-Factory write `<image>` where the next of the record's images belongs."""
        parts, start = [], 0
        for placeholder in _PLACEHOLDER.finditer(text):
            if name := self._take_listed(placeholder[1]):
                parts += [
                    *_as_parts(text[start : placeholder.start()]),
                    self._media.part(placeholder[1], name),
                ]
                start = placeholder.end()
        return [*parts, *_as_parts(text[start:])]

    def _take_listed(self, kind: str) -> str | None:
        index = next((n for n, (listed, _) in enumerate(self._listed) if listed == kind), None)
        return None if index is None else self._listed.pop(index)[1]

    def _part(self, written: str | Part) -> Part:
        if isinstance(written, str):
            return {"type": "text", "text": written}
        part = {key: value for key, value in written.items() if value is not None}
        kind = str(part.get("type"))
        if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            return part if kind == "text" else {"type": "text", "text": part["text"]}
        if kind in _MEDIA_PARTS:
            return self._media_part(_MEDIA_PARTS[kind], part)
        if kind not in _OTHER_PARTS:
            raise ValueError(f"has a part of type {part.get('type')!r:.40} that cannot be sent as it is")
        return part

    def _media_part(self, kind: str, part: Part) -> Part:
        url_key = f"{kind}_url"
        given = part.get(url_key) or part.get(kind) or part.get("url") or part.get("path")
        details = dict(given) if isinstance(given, dict) else {"url": given}
        if self._key == "messages" and part["type"] == url_key and isinstance(given, dict) and "url" in given:
            return part  # a request may name a file that only the server has
        if "uuid" in part and not given:  # vLLM finds it in its cache
            return part
        if not isinstance(name := details.pop("url", None) or self._take_listed(kind), str):
            raise ValueError(f"has a part of type '{part['type']}' that names no URL or file")
        details |= {"detail": part["detail"]} if "detail" in part else {}
        return {"type": url_key, url_key: self._media.part(kind, name)[url_key] | details}


def read_tools(written: Any) -> list[dict[str, Any]]:
    """Data sets list bare functions, often as JSON in a string."""
    tools = _mappings_in(written, "tools")
    for index, tool in enumerate(tools):
        if "name" in tool and tool.get("type", "function") == "function" and "function" not in tool:
            function = {key.replace("input_schema", "parameters"): tool[key] for key in tool if key != "type"}
            tools[index] = {"type": "function", "function": function}
    return tools


def unquoted(written: Any, name: str) -> Any:
    """A table's cell holds a list or a mapping as JSON in a string."""
    if not isinstance(written, str):
        return written
    try:
        return json.loads(written) if written.strip() else []
    except ValueError:
        raise ValueError(f"{name} is text that is not valid JSON") from None


def _mappings_in(written: Any, name: str) -> list[dict[str, Any]]:
    found = unquoted(written, name)
    listed = [unquoted(each, name) for each in found] if isinstance(found, list) else [found]
    if not all(isinstance(each, dict) for each in listed):
        raise ValueError(f"{name} should be a mapping or a list of them")
    return listed


def _role_of(turn: dict[str, Any]) -> str:
    written = turn.get("role") or turn.get("from")
    if not written:
        raise ValueError("needs a 'role' or a 'from'")
    if not (role := _ROLES.get(str(written).strip().lower())):
        raise ValueError(f"has the unknown role {written!r:.40}. Use system, user, assistant or tool")
    return role


def _one_for_each(results: Any, calls: int) -> list[Any]:
    """LLaMA-Factory answers several calls with one turn, which lists their results."""
    try:
        listed = json.loads(results) if calls > 1 and isinstance(results, str) else None
    except ValueError:
        listed = None
    return list(map(_as_text, listed)) if isinstance(listed, list) and len(listed) == calls else [results]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_parts(content: str | list[Part]) -> list[Part]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
