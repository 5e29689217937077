"""The requests of `tool_calls`: those that come with it, and those in a user's file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweep.core.errors import UsageError
from sweep.core.json_records import MAX_BYTES, check_size, convert, read_records, refusing_at
from sweep.evals.base import Question
from sweep.workloads.lines import Line, LineReader

Json = dict[str, Any]
Call = tuple[str, Json]  # a tool's name, and its arguments
VALID = "valid"


@dataclass(frozen=True)
class ToolRequest(Question):
    """Its `text` is the request's body, as JSON."""

    place: str = ""  # in the user's file, or among the bundled requests
    example: Sequence[Call] = field(default=(), repr=False)  # a right reply, for rehearsals
    may_answer: bool = False  # in words, with no call

    @property
    def body(self) -> Json:
        return dict(json.loads(self.text))


def validator_of(tool: Mapping[str, Any]) -> Any:
    """Its registry is empty, so a `$ref` to another document is never fetched."""
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = tool["function"].get("parameters") or {}
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def read_requests(path: Path, count: int | None) -> list[ToolRequest]:
    """Reads the first `count` records, or all of them."""
    requests, reader, checked = [], LineReader(path.parent, prefer_conversation=True), set[str]()
    try:
        check_size(path, [path], MAX_BYTES)
        for place, record in read_records(path, MAX_BYTES):
            with refusing_at(path, place):
                body = _body_of(reader.read(record))
                if (tools := json.dumps(body["tools"])) not in checked:  # a log repeats them in every line
                    _check_tools(body["tools"])
                    checked.add(tools)
            requests.append(ToolRequest(json.dumps(body, ensure_ascii=False), VALID, place=place))
            if len(requests) == count:
                break
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if not requests:
        raise UsageError(f"{path} holds no requests.")
    return requests


def _body_of(line: Line | None) -> Json:
    if not (line and line.fields.get("tools")):
        raise ValueError("it needs 'messages' and 'tools', because each request must be answered by a call")
    if line.fields.get("tool_choice") == "none":
        raise ValueError("its tool_choice is 'none', but each request must be answered by a call")
    messages = line.messages or [{"role": "user", "content": convert(line.prompt, str, "prompt")}]
    if messages[-1]["role"] == "assistant":  # a whole conversation is asked again up to its last call
        calling = [index for index, message in enumerate(messages) if index and message.get("tool_calls")]
        if not calling:
            raise ValueError("it ends with the assistant's reply, and has no tool call to ask for again")
        messages = messages[: calling[-1]]
    fields = {name: value for name, value in line.fields.items() if name not in ("model", "n")}
    budget = {"max_tokens": line.max_tokens} if line.max_tokens else {}
    return {"messages": messages, **fields, **budget}


def _check_tools(tools: Sequence[Json]) -> None:
    from jsonschema import SchemaError
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    for index, tool in enumerate(tools):
        function = convert(tool.get("function"), Json, f"tools[{index}].function")
        name = convert(function.get("name"), str, f"tools[{index}].function.name")
        schema = convert(function.get("parameters") or {}, Json, f"the parameters of {name}")
        convert(schema.get("$schema", ""), str, f"the $schema of {name}")
        try:
            validator_of(tool).check_schema(schema)
        except SchemaError as error:
            where = error.json_path
            raise ValueError(f"the schema of {name} is wrong at {where}: {error.message:.200}") from None
        resource = Resource.from_contents(schema, DRAFT202012)
        for reference in _loose_references(resource, Registry().resolver_with_root(resource)):
            problem = f"the schema of {name} refers to {reference:.200}, which is not in it"
            raise ValueError(f"{problem}. Nothing is fetched, so put that part under $defs")


def _loose_references(resource: Any, resolver: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        try:
            resolver.lookup(resource.contents["$ref"])
        except Unresolvable:
            yield resource.contents["$ref"]
    for part in resource.subresources():
        yield from _loose_references(part, resolver.in_subresource(part))


def as_sent(calls: Sequence[Call]) -> list[Json]:
    """Calls as an assistant's message holds them. Mistral's templates want ids of nine characters."""
    return [
        {
            "id": f"call{index:05}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given)},
        }
        for index, (name, given) in enumerate(calls)
    ]


# The bundled requests test the server, not the model's wits. Each says outright what to call, and the schemas
# allow little else, so that a value which a parser has damaged no longer fits.


def _object(**properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _one_of(*texts: str) -> Json:
    return {"type": "string", "enum": list(texts)}


def _whole(lowest: int, highest: int) -> Json:
    return {"type": "integer", "minimum": lowest, "maximum": highest}


def _list_of(item: Json) -> Json:
    return {"type": "array", "items": item, "minItems": 1, "maxItems": 3}


_CITY = _one_of("Lisbon", "Nairobi", "Osaka")
_NOTE = 'Zoë said "a < b" & left for 東京'
_TOOLS = {
    "get_weather": (
        "Gives today's weather in a city.",
        _object(city=_CITY, unit=_one_of("celsius", "fahrenheit")),
    ),
    "get_time": ("Gives the local time in a city.", _object(city=_CITY)),
    "list_alarms": ("Lists all alarms.", _object()),
    "set_heater": (
        "Sets a heater.",
        _object(
            room=_whole(1, 99),
            degrees={"type": "number", "minimum": 5, "maximum": 30},
            quiet={"type": "boolean"},
        ),
    ),
    "track_parcel": ("Finds a parcel by its code.", _object(code=_one_of("20417", "31950"))),
    "save_note": ("Saves a note.", _object(text=_one_of(_NOTE))),
    "place_order": (
        "Orders some items.",
        _object(
            address=_object(city=_CITY, floor=_whole(0, 40)),
            items=_list_of(_object(name=_one_of("lamp", "chair"), count=_whole(1, 9))),
        ),
    ),
    "plan_route": (
        "Plans a route through some stops.",
        _object(
            stops=_list_of({"$ref": "#/$defs/stop"}), budget={"anyOf": [_whole(1, 999), {"type": "null"}]}
        )
        | {"$defs": {"stop": _object(city=_CITY, nights=_whole(1, 9))}},
    ),
}


def _request(
    place: str,
    prompt: str,
    *example: Call,
    earlier: Sequence[Json] = (),
    may_answer: bool = False,
    **fields: Any,
) -> ToolRequest:
    """It offers the tools of its example, and one more to choose wrongly."""
    names = dict.fromkeys(("get_time", *(name for name, _ in example)))
    tools = [
        {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
        for name, (text, schema) in _TOOLS.items()
        if name in names
    ]
    body = {"messages": [{"role": "user", "content": prompt}, *earlier], "tools": tools, **fields}
    text = json.dumps(body, ensure_ascii=False)
    return ToolRequest(text, VALID, place=f"the request '{place}'", example=example, may_answer=may_answer)


def _answered(*results: tuple[Call, str]) -> list[Json]:
    calls = as_sent([call for call, _ in results])
    return [
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": call["id"], "content": result}
            for call, (_, result) in zip(calls, results, strict=True)
        ),
    ]


def _weather(city: str) -> Call:
    return "get_weather", {"city": city, "unit": "celsius"}


def _time(city: str) -> Call:
    return "get_time", {"city": city}


def bundled_requests() -> list[ToolRequest]:
    order = {
        "address": {"city": "Osaka", "floor": 12},
        "items": [{"name": "lamp", "count": 2}, {"name": "chair", "count": 4}],
    }
    route = {"stops": [{"city": "Lisbon", "nights": 2}, {"city": "Nairobi", "nights": 5}], "budget": None}
    time_then_weather = (
        "Call get_time for Osaka. Once you have its result, call get_weather for Osaka in celsius."
    )
    osaka_time = _answered((_time("Osaka"), '{"time": "09:30"}'))
    return [
        _request("one call", "Call get_weather for Lisbon, in celsius.", _weather("Lisbon")),
        _request(
            "numbers",
            "Call set_heater to set room 14 to 21.5 degrees, in quiet mode.",
            ("set_heater", {"room": 14, "degrees": 21.5, "quiet": True}),
        ),
        _request(
            "digits as text", "Call track_parcel for the code 20417.", ("track_parcel", {"code": "20417"})
        ),
        _request(
            "escapes", f"Call save_note with exactly this text: {_NOTE}", ("save_note", {"text": _NOTE})
        ),
        _request("no arguments", "Call list_alarms.", ("list_alarms", {})),
        _request(
            "nested",
            "Call place_order for 2 of the item lamp and 4 of the item chair, to floor 12 in Osaka.",
            ("place_order", order),
        ),
        _request(
            "references",
            "Call plan_route for 2 nights in Lisbon and then 5 in Nairobi, with a budget of null.",
            ("plan_route", route),
        ),
        _request(
            "parallel",
            "In this one turn, call get_weather in celsius for each of Lisbon, Nairobi and Osaka.",
            *map(_weather, ("Lisbon", "Nairobi", "Osaka")),
        ),
        _request(
            "parallel tools",
            "In this one turn, call both get_time and get_weather for Nairobi, in celsius.",
            _time("Nairobi"),
            _weather("Nairobi"),
        ),
        _request("required", "How warm is Nairobi, in celsius?", _weather("Nairobi"), tool_choice="required"),
        _request(
            "named",
            "How warm is Osaka, in celsius?",
            _weather("Osaka"),
            tool_choice={"type": "function", "function": {"name": "get_weather"}},
        ),
        _request("after a result", time_then_weather, _weather("Osaka"), earlier=osaka_time, may_answer=True),
        _request(
            "required after a result",
            time_then_weather,
            _weather("Osaka"),
            earlier=osaka_time,
            tool_choice="required",
        ),
        _request(
            "after two results",
            "Which is warmer today, Lisbon or Osaka?",
            _weather("Nairobi"),
            earlier=_answered(
                (_weather("Lisbon"), '{"degrees": 19}'), (_weather("Osaka"), '{"degrees": 11}')
            ),
            may_answer=True,
        ),
    ]
