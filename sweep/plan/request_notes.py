"""Warns where the requests may not be the ones that the user expects."""

import json
from collections.abc import Iterable, Iterator

from sweep.config.run import Config
from sweep.model import Point


def request_notes(points: Iterable[Point], config: Config) -> Iterable[str]:
    return dict.fromkeys(note for point in points for note in _notes_on(point, config))


def _notes_on(point: Point, config: Config) -> Iterator[str]:
    load, file, body = point.load, point.load.file, json.loads(point.load.body)
    if file:
        yield from file.notes
    if file and file.prompts and not load.open_ended and point.requests.at_least > len(file.prompts):
        yield f"num_requests is lowered to {len(file.prompts)}, because {file.path} holds no more requests."
    if file and file.models not in ((), (point.server.served_name,)) and "model" not in body:
        yield (
            f"{file.path} names the model of its requests ({', '.join(file.models[:5])}). "
            "To send them all to the server's own model instead, add +load.body.model=null."
        )
    least = body.get("min_tokens")
    if load.output_tokens and isinstance(least, int) and least > load.output_tokens[0]:
        yield "load.body.min_tokens is lowered to osl in the requests that ask for a shorter reply."
    ids = load.prompt_format == "ids"
    chats = 0 if ids or not file else file.chats
    templated = load.chat_template if file and file.kind == "prompts" else load.api == "chat"
    all_chat = not ids and (templated or (file and chats == len(file.prompts)))
    if config.url_api == "chat" and not all_chat:
        yield "url names the chat route, but load.api or prompt_format chooses the completions route."
    if config.url_api == "completions" and (chats or (templated and not ids)):
        yield "url names the completions route, but requests with messages go to the chat route beside it."
