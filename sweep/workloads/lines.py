"""Reads one record of a prompt file or of a file of conversations. See docs/reference/formats.md.

A record is an OpenAI request, perhaps inside a line of a batch file or a log, or else a line of a data set.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from sweep.core.json_records import convert
from sweep.model.load import MAX_TOKENS
from sweep.workloads.messages import (
    INSTRUCTING_ROLES,
    ROLE_KEYS,
    MediaFiles,
    Message,
    MessageReader,
    read_tools,
    unquoted,
)

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
MAX_TURNS = 250_000  # of one record
MAX_EMPTY_RECORDS = 100_000

DATA_SET_KEYS = ("conversations", "conversation", "turns")
_CHAT_KEYS = ("messages", *DATA_SET_KEYS)
_TEXT_KEYS = ("text_input", "text")  # AIPerf's
_ENVELOPES = ("body", "payload", "request", "request_body")
_GROUPED_FIELDS = ("extra", "sampling_params")  # AIPerf's and SGLang's
_LENGTH_KEYS = ("output_tokens", "output_length", "max_new_tokens", "max_output_tokens")
_MEDIA_KEYS = {"image_files": "image"} | {
    spelling: kind for kind in ("image", "video", "audio") for spelling in (kind, f"{kind}s")
}
_MAX_NAMED_KEYS = 12

# The fields of a completions or chat request in OpenAI's API, vLLM 0.36 and SGLang 1.0.1, or older ones.
_NAMES = """
    model max_completion_tokens n best_of stop seed suffix echo temperature top_p presence_penalty
    frequency_penalty logit_bias logprobs top_logprobs response_format tools tool_choice parallel_tool_calls
    functions function_call reasoning reasoning_effort verbosity prediction modalities service_tier
    prompt_cache_key user safety_identifier metadata store

    top_k min_p repetition_penalty repetition_detection length_penalty use_beam_search min_tokens ignore_eos
    stop_token_ids stop_regex no_stop_trim include_stop_str_in_output bad_words allowed_token_ids
    skip_special_tokens spaces_between_special_tokens prompt_logprobs logprob_token_ids return_token_ids
    return_tokens_as_token_ids return_hidden_states return_routed_experts stream_interval
    structured_outputs json_schema regex ebnf guided_json guided_regex guided_choice guided_grammar
    chat_template chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens
    documents truncate_prompt_tokens truncation_side thinking thinking_token_budget include_reasoning
    separate_reasoning stream_reasoning mm_processor_kwargs media_io_kwargs images_config video_config
    min_dynamic_patch max_dynamic_patch use_audio_in_video lora_path priority cache_salt extra_key
    data_parallel_rank vllm_xargs custom_logit_processor custom_params nvext watermark watermarking
    return_token_offsets return_prompt_text return_prompt_token_ids return_meta_info
    return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 doc_split_options
"""
REQUEST_FIELDS = frozenset(_NAMES.split())
"""Beside the prompt and `max_tokens`. Any other key of a line is the user's own label, and is not sent."""

BOOKKEEPING = {"user": str, "safety_identifier": str, "metadata": dict, "store": bool}
"""These are sent if they have the API's type. They ask no work of the server, so they are in no id."""

AS_IF_ABSENT = {"temperature": 0, "n": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""A request that has these and no other fields is the same as one that has none."""

CHANGE_THE_PROMPT = frozenset(
    {"tools", "functions", "documents", "chat_template", "chat_template_kwargs", "add_generation_prompt"}
    | {"continue_final_message", "add_special_tokens", "truncate_prompt_tokens"}
    | {"reasoning", "reasoning_effort", "thinking"}
)
"""With any of these, only the server can count the prompt's tokens."""


class NoPrompt(ValueError):
    """A record is in none of the forms that hold a prompt."""


class _Settings(Struct):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    extra_body: dict[str, Any] | None = None


@dataclass
class Line:
    """What a record asks for. If it has `messages`, they are sent in place of its `prompt`."""

    source: str  # the key that held them
    prompt: str | list[int] | None
    messages: list[Message]
    fields: dict[str, Any]  # the rest of the request
    max_tokens: int | None
    rest: dict[str, Any]  # the keys that are no part of a request
    later: list["Line"] = field(default_factory=list)  # more questions, whose replies were not recorded


class LeftOut:
    """Counts what a file holds and its requests do not."""

    def __init__(self) -> None:
        self.keys, self.empty_records = Counter[str](), 0

    def count_empty_record(self) -> None:
        self.empty_records += 1
        if self.empty_records > MAX_EMPTY_RECORDS:
            raise ValueError(
                f"over {MAX_EMPTY_RECORDS:,} conversations have no user turn, which is the limit"
            )

    def notes(self, file: str) -> list[str]:
        notes = []
        if self.empty_records:
            notes.append(f"{file}: {self.empty_records} conversations have no user turn and are left out.")
        if self.keys:
            commonest = self.keys.most_common(_MAX_NAMED_KEYS)
            names = [key[:40].encode("unicode_escape").decode() for key, _ in commonest]
            more = f" and {len(self.keys) - len(names)} more" if len(self.keys) > len(names) else ""
            notes.append(f"{file}: these parts of its lines are not used: {', '.join(names)}{more}.")
        return notes


class LineReader:
    """Reads the records of one file. Some data sets give both a prompt and its whole conversation."""

    def __init__(self, folder: Path, prefer_conversation: bool = False) -> None:
        self._media = MediaFiles(folder)
        first = (*_CHAT_KEYS, "prompt") if prefer_conversation else ("prompt", *_CHAT_KEYS)
        self._sources = (*first, "content", *_TEXT_KEYS)

    def read(self, record: Any) -> Line | None:
        """Raises ValueError. Returns None for a conversation with no user turn, as ShareGPT has many."""
        rest = self._request_in(record)
        source = next((key for key in self._sources if rest.get(key)), None)
        if source is None:
            if not rest.keys().isdisjoint(_CHAT_KEYS):
                return None
            raise NoPrompt("it needs a 'prompt', 'messages' or 'conversations' that is not empty")
        written = rest.pop(source)
        if source in _CHAT_KEYS:
            written = convert(unquoted(written, source), list[Any], source)
            if len(written) > MAX_TURNS:
                raise ValueError(f"{source} has more than {MAX_TURNS:,} turns, which is the limit")
        if source == "turns" and not any(map(_is_message, written)):
            return self._questions(written, rest)
        line = Line(source, None, [], *_take_fields(rest, source), rest)
        self._take_prompt(line, written)
        msgspec.json.encode((line.prompt, line.messages, line.fields))  # raises for text that cannot be sent
        return line if line.prompt or line.messages else None

    def _request_in(self, record: Any) -> dict[str, Any]:
        """Opens a batch file's or a log's line. Nulls stand for absent keys in exported tables."""
        request = convert(record, dict[str, Any])
        while not any(map(request.get, self._sources)):
            if not (envelope := next(filter(request.get, _ENVELOPES), None)):
                break
            request |= convert(unquoted(request.pop(envelope), envelope), dict[str, Any], envelope)
        for group in _GROUPED_FIELDS:
            if isinstance(grouped := request.get(group), dict):
                del request[group]
                request |= {key if _is_field(key) else f"{group}.{key}": grouped[key] for key in grouped}
        return {key: value for key, value in request.items() if value is not None}

    def _take_prompt(self, line: Line, written: Any) -> None:
        source, listed = line.source, _take_media(line.rest)
        system = [{"role": "system", "content": line.rest.pop("system")}] if line.rest.get("system") else []
        if source in ("prompt", *_TEXT_KEYS):
            line.prompt = convert(written, str | list[int], source)
            if not (system or listed):
                return
        if source in _CHAT_KEYS:
            turns = convert(written, list[dict[str, Any]], source)
        else:
            turns = [{"role": "user", "content": written}]
        reader = MessageReader(source, self._media, listed)
        messages = reader.read(turns)
        line.rest |= dict.fromkeys(sorted(reader.unused))
        if source in DATA_SET_KEYS:
            messages = _from_the_first_question(messages)
        if system and messages:
            messages = MessageReader("system", self._media, []).read(system) + messages
        line.messages = messages

    def _questions(self, turns: list[Any], record: dict[str, Any]) -> Line | None:
        """Spec-Bench and AIPerf list only the user's side. An AIPerf turn is a record of its own."""
        shared = {key: record[key] for key in record if _is_field(key) and key != "model"}
        opening = {key: record[key] for key in record if key not in shared}  # such as `system` and `image`
        lines: list[Line] = []
        for index, written in enumerate(turns):
            turn = dict(written) if isinstance(written, dict) else {"text": written}
            role, text = turn.pop("role", None) or "user", turn.pop("text", None)
            if role == "system" and not lines:
                opening["system"] = text
                continue
            try:
                if role != "user" or not isinstance(text, str):
                    raise ValueError("it should be the user's text, or a mapping that has it as 'text'")
                asked = {"turns": [{"role": "user", "content": text}]}
                line = self.read(shared | ({} if lines else opening) | turn | asked)
            except ValueError as error:
                raise ValueError(f"turns[{index}]: {error}") from None
            lines += [line] if line else []
        if lines:
            lines[0].later = lines[1:]
        return lines[0] if lines else None


def _is_message(turn: Any) -> bool:
    if not isinstance(turn, dict):
        return False
    role = next(filter(None, map(turn.get, ROLE_KEYS)), "user")
    return role not in ("user", "system") or "content" in turn or "value" in turn


def _is_field(key: str) -> bool:
    return key in REQUEST_FIELDS or key in _LENGTH_KEYS or key in ("max_tokens", "extra_body")


def _take_fields(rest: dict[str, Any], source: str) -> tuple[dict[str, Any], int | None]:
    """Returns the request's fields, and its `max_tokens`."""
    known = [
        key for key in rest if key in REQUEST_FIELDS and isinstance(rest[key], BOOKKEEPING.get(key, object))
    ]
    if source in DATA_SET_KEYS and "model" in known:  # there it says who wrote the replies
        known.remove("model")
    settings = convert(rest, _Settings)
    fields = {key: rest.pop(key) for key in known}
    fields |= {key: getattr(settings, key) for key in ("n", "max_completion_tokens") if key in fields}
    if "tools" in fields:
        fields["tools"] = read_tools(fields["tools"])
        if not fields["tools"]:  # vLLM refuses an empty list
            del fields["tools"]
    extra = rest.pop("extra_body", {})
    if extra.keys() & {"prompt", "messages"}:
        raise ValueError("extra_body cannot hold the prompt or the messages")
    convert(extra, _Settings, "extra_body")
    fields |= extra
    rest.pop("max_tokens", None)
    if rest.get("stream") is True:
        del rest["stream"]
    length_key = next((key for key in _LENGTH_KEYS if key in rest), None)
    if length_key and not (settings.max_tokens or settings.max_completion_tokens):
        fields["max_tokens"] = convert(rest.pop(length_key), Tokens, length_key)
    return fields, settings.max_tokens


def _take_media(rest: dict[str, Any]) -> list[tuple[str, str]]:
    listed = []
    for key in [key for key in rest if key in _MEDIA_KEYS]:
        names = convert(rest.pop(key), str | list[str], key)
        listed += [
            (_MEDIA_KEYS[key], name) for name in ([names] if isinstance(names, str) else names) if name
        ]
    return listed


def _from_the_first_question(messages: list[Message]) -> list[Message]:
    """ShareGPT's long conversations were cut into pieces, and a piece may open with a reply."""
    for index, message in enumerate(messages):
        if message["role"] == "user" and message["content"]:
            return [each for each in messages[:index] if each["role"] in INSTRUCTING_ROLES] + messages[index:]
    return []
