"""Makes a point's prompts new to a server's prefix cache, and keeps their lengths and what they share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sweep.load.random_prompts import Draws
from sweep.model import Load, digest
from sweep.model.load import NO_SALT


class Salt:
    """Random prompts get other tokens. A user's own get a `cache_salt`, or else a tag at their start."""

    def __init__(self, load: Load) -> None:
        self._text = "" if load.prompt_salt == NO_SALT else load.prompt_salt or ""
        self._in_field = load.sends_cache_salt
        self.number = int(digest(self._text), 16) if self._text else 0
        self.tag = f"[{self._text}]\n" if self._text and not self._in_field else ""

    def drawn(self, draws: Draws) -> Draws:
        """Equal draws stay equal, so that prompts still share their prefixes."""
        if not self.number:
            return draws
        mixed = (draws.astype(np.uint64) + np.uint64(self.number >> 32)) * np.uint64(self.number | 1)
        return (mixed >> np.uint64(32)).astype(np.uint32)

    def fields(self, request: dict[str, Any]) -> dict[str, str]:
        """A request's own `cache_salt` keeps it apart from other tenants', so it is kept within ours."""
        if not (self._text and self._in_field):
            return {}
        own = request.get("cache_salt")
        return {"cache_salt": digest(self._text, own) if own else self._text}

    def tagged(self, request: dict[str, Any], encode: Callable[[str], list[int]]) -> dict[str, Any]:
        if not self.tag:
            return request
        if messages := request.get("messages"):
            return request | {"messages": [with_prefix(messages[0], self.tag), *messages[1:]]}
        prompt = request["prompt"]
        if isinstance(prompt, str):
            return request | {"prompt": self.tag + prompt}
        return request | {"prompt": prompt[:1] + encode(self.tag) + prompt[1:]}  # after its start token


def with_prefix(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    return message | {
        "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    }
