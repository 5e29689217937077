"""Works out the digests by which a prompt file counts in an id."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sweep.model.ids import set_fields
from sweep.model.prompts import Prompt, Turns
from sweep.plan.request_fields import AS_IF_ABSENT, BOOKKEEPING

_FIRST_FIELDS = ("text", "messages", "output_tokens", "input_tokens", "hash_ids", "at_ms")


def digest_of(prompts: Iterable[Prompt]) -> str:
    """Gives what `digest` would give for a list of all the prompts' rows, without making that list."""
    hasher, separator = hashlib.sha256(b"[["), b""
    for prompt in prompts:
        hasher.update(separator + json.dumps(_row(prompt)).encode())
        separator = b", "
    hasher.update(b"]]")
    return hasher.hexdigest()[:16]


def text_turns(messages: list[dict[str, Any]]) -> Turns | None:
    """Returns the roles and their text, or None if the messages hold more than that."""
    turns = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part.get("text"), str) for part in content):
            content = "".join(part["text"] for part in content)
        others = [value for key, value in message.items() if key not in ("role", "content")]
        if any(others) or not isinstance(content, str):
            return None
        turns.append((message["role"], content))
    return tuple(turns)


def without_model(prompt: Prompt) -> Prompt:
    return replace(
        prompt, fields={key: item for key, item in (prompt.fields or {}).items() if key != "model"}
    )


def as_first_released(prompt: Prompt) -> Prompt:
    """The first release kept only the prompt's text and `max_tokens`."""
    messages = () if prompt.text or prompt.messages else (prompt.fields or {}).get("messages", ())
    turns = text_turns([{"role": each["role"], "content": each.get("content")} for each in messages])
    return replace(prompt, messages=prompt.messages or turns or (), fields=None)


def _row(prompt: Prompt) -> list[Any]:
    """The released ids hash six fields by position. Any later field counts only where it is set."""
    values = dict(vars(prompt))
    if fields := {key: item for key, item in (prompt.fields or {}).items() if key not in BOOKKEEPING}:
        if turns := text_turns(fields.get("messages", [])):
            values["messages"] = turns
            del fields["messages"]
        if all(key in AS_IF_ABSENT and AS_IF_ABSENT[key] == item for key, item in fields.items()):
            fields = {}
    later = set_fields(prompt) | {"fields": sorted(fields.items())}
    kept = [(name, item) for name, item in later.items() if name not in _FIRST_FIELDS and item != []]
    return [*(values[name] for name in _FIRST_FIELDS), *sorted(kept)]
