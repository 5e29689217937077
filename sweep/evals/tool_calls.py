"""Asks for tool calls, streamed and not. Each must name a tool that was offered, and fit its schema."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import msgspec

from sweep.columns.evals import GradedReply
from sweep.core.errors import Status, UsageError
from sweep.engines import get_engine
from sweep.evals.base import Grade, Question, Reply, ToolCall, Unsupported
from sweep.evals.sampled import SampledEval
from sweep.evals.tool_requests import (
    VALID,
    Json,
    ToolRequest,
    as_sent,
    bundled_requests,
    read_requests,
    validator_of,
)
from sweep.model.server import Server

if TYPE_CHECKING:
    from sweep.evals.client import EvalClient

_BUDGET = 8192  # a model may think at length before it calls
_LEAST_BUDGET = 256
_BYTES_PER_TOKEN = 3  # errs low, so that a budget fits beside a long prompt
_PARSER_FLAGS = {"vllm": ("enable-auto-tool-choice", "tool-call-parser"), "sglang": ("tool-call-parser",)}
_DYNAMO_PARSERS = ("dyn-tool-call-parser", "tool-call-parser", "DYN_TOOL_CALL_PARSER")
_ANY_PARSER = (
    "--tool-call-parser (on vLLM with --enable-auto-tool-choice, and on Dynamo --dyn-tool-call-parser)"
)
# The ways in which the models that vLLM and SGLang have parsers for mark a call.
_MARKUP = re.compile(
    r"</?[\w:|\uff5c]*(?:tool|function)[_▁]call\w*|\[TOOL_CALLS\]|\uff5cDSML\uff5c|\]<\]minimax\[>\["
    r"|<(?:function|parameter)=|<(?:invoke|parameter) name=|</(?:parameter|invoke|function)>"
    r"|</?arg_(?:key|value)>|<\|(?:python_tag|channel|call|im_end|action_start|START_ACTION)\|>"
)


class Flaw(StrEnum):
    SERVER_ERROR = "server error"
    CUT_OFF = "cut off"
    LEAKED_MARKUP = "leaked markup"
    LEAKED_REASONING = "leaked reasoning"
    ONLY_REASONING = "only reasoning"
    NO_CALL = "no call"
    UNKNOWN_TOOL = "unknown tool"
    WRONG_TOOL = "wrong tool"
    NOT_JSON = "not JSON"
    AGAINST_SCHEMA = "against the schema"
    BAD_ID = "bad id"
    BAD_FINISH = "bad finish_reason"
    LOST_CALL = "lost call"


class Fault(NamedTuple):
    flaw: Flaw
    detail: str


class ToolCalls(SampledEval):
    """`data` is a file of chat requests with `tools`, in place of the bundled ones."""

    tool_choice: Literal["required"] | None = None  # for the requests that leave it to the model
    strict: bool = False  # marks each tool so, which has the engine hold the arguments to its schema

    default_floor = 1.0

    def load_questions(self) -> list[ToolRequest]:
        return read_requests(Path(self.data), self.questions) if self.data else bundled_requests()

    def rehearsal_questions(self) -> list[ToolRequest]:
        """The user's file is checked, but only the bundled requests have right replies to rehearse."""
        self.load_questions()
        return bundled_requests()

    @property
    def expected_questions(self) -> int:
        return 2 * (self.questions or len(bundled_requests()))

    def check_server(self, server: Server) -> None:
        """A `--config` file or a command of the user's own may set a parser that the flags do not show."""
        engine, router, workers = get_engine(str(server.engine)), server.routed_by, server.workers
        usual_command = router.worker_command(engine) if router else engine.command
        if any("config" in worker.flags or worker.program != usual_command for worker in workers):
            return
        if server.router == "dynamo":  # its frontend parses, as the workers or its own flags tell it to
            given = {name for member in server.members for name in (*member.flags, *member.env)}
            missing = ["dyn-tool-call-parser"] if given.isdisjoint(_DYNAMO_PARSERS) else []
        else:
            needed = _PARSER_FLAGS.get(engine.name, ())
            missing = [flag for flag in needed if not all(worker.flags.get(flag) for worker in workers)]
        if missing:
            flags = " and ".join(f"--{flag}" for flag in missing)
            raise Unsupported(f"The server would parse no tool calls. Add {flags} to its args.")

    def request(self, question: Question, context: int | None) -> dict[str, Any]:
        """A logged request keeps its own sampling and budget, unless the eval's keys replace them."""
        body: Json = {"temperature": 0} | cast(ToolRequest, question).body
        if self.max_tokens:
            body.pop("max_completion_tokens", None)
        if not body.keys() & {"max_tokens", "max_completion_tokens"}:
            room = context - len(question.text.encode()) // _BYTES_PER_TOKEN if context else 2 * _BUDGET
            body["max_tokens"] = min(max(room // 2, _LEAST_BUDGET), _BUDGET)
        if self.tool_choice and body.get("tool_choice", "auto") == "auto":
            body["tool_choice"] = self.tool_choice
        if self.strict:
            body["tools"] = [
                tool | {"function": tool["function"] | {"strict": True}} for tool in body["tools"]
            ]
        return self.with_sampling(body)

    def run(self, questions: Sequence[Question], client: "EvalClient") -> Grade:
        asked = cast(Sequence[ToolRequest], questions)
        # SGLang refuses nothing without a parser. It returns the call as text.
        if (
            client.engine == "sglang"
            and client.get("/server_info").get("tool_call_parser", "unknown") is None
        ):
            raise Unsupported("The server has no tool parser. Give it --tool-call-parser.")
        requests = [self.request(question, client.context) for question in asked]
        if self._is_rehearsed:
            for request, question in zip(requests, asked, strict=True):
                calls = as_sent(question.example)
                request["rehearsed_reply"] = [call | {"index": index} for index, call in enumerate(calls)]
        whole = client.ask(requests, self.concurrency or 1)
        streamed = client.ask([request | {"stream": True} for request in requests], self.concurrency or 1)

        answers = []
        for number, (question, request, *pair) in enumerate(
            zip(asked, requests, whole, streamed, strict=True)
        ):
            faults = [self._fault(question, request, reply) for reply in pair]
            if len(question.example) > 1 and not any(faults) and not any(reply.error for reply in pair):
                faults = [_lost_call(*pair), _lost_call(*reversed(pair))]
            for is_streamed, reply, fault in zip((False, True), pair, faults, strict=True):
                answers.append(self._answer(number, question, reply, fault, is_streamed))
        return self._explained(answers, [*whole, *streamed], asked)

    def _fault(self, question: ToolRequest, request: Json, reply: Reply) -> Fault | None:
        """A parser that crashes is at fault. Any other failed request says nothing about tool calls."""
        if reply.error:
            return Fault(Flaw.SERVER_ERROR, reply.error) if reply.http_status in (200, 500) else None
        if reply.finish_reason == "length":
            return Fault(Flaw.CUT_OFF, "it ran out of tokens")
        for text in (reply.text, *(str(call.arguments) for call in reply.tool_calls)):
            # A coding agent may be working on such markup.
            if leaked := [mark for mark in _MARKUP.findall(text) if mark not in question.text]:
                return Fault(Flaw.LEAKED_MARKUP, f"it holds {leaked[0]}")
        if self.readable(reply).text != reply.text:
            return Fault(
                Flaw.LEAKED_REASONING, "its content holds reasoning, so --reasoning-parser is needed"
            )
        choice = request.get("tool_choice", "auto")
        if not reply.tool_calls:
            if reply.text.strip():
                is_allowed = question.may_answer and choice == "auto"
                return None if is_allowed else Fault(Flaw.NO_CALL, f"it says {reply.text.strip()!r:.100}")
            if reply.reasoning.strip():
                return Fault(Flaw.ONLY_REASONING, "it has reasoning, but no call and no content")
            return Fault(Flaw.NO_CALL, "it is empty")
        if fault := next(filter(None, (_fault_of(call, request) for call in reply.tool_calls)), None):
            return fault
        ids = [call.id for call in reply.tool_calls]
        if not all(ids) or len(set(ids)) < len(ids):
            return Fault(Flaw.BAD_ID, f"each call needs an id of its own, and they are {ids}")
        # OpenAI, and vLLM after it, end a forced call with `stop`.
        if reply.finish_reason != "tool_calls" and (reply.finish_reason != "stop" or choice == "auto"):
            return Fault(Flaw.BAD_FINISH, f"it has a call, but ends with {reply.finish_reason!r}")
        return None

    def _answer(
        self, number: int, question: ToolRequest, reply: Reply, fault: Fault | None, is_streamed: bool
    ) -> GradedReply:
        """Both replies to a request have its number, so that a comparison counts the request once."""
        answer = self._graded(number, "batch", question, replace(reply, error=None) if fault else reply)
        answer["streamed"] = is_streamed
        if answer["error"] is None:
            calls = (json.dumps(vars(call), ensure_ascii=False) for call in reply.tool_calls)
            answer["reply"] = "\n".join(filter(None, [reply.text, *calls]))
            answer["parsed"], answer["correct"] = str(fault.flaw) if fault else VALID, not fault
            answer["fault"] = fault.detail if fault else None
        return answer

    def _explained(
        self, answers: list[GradedReply], replies: list[Reply], asked: Sequence[ToolRequest]
    ) -> Grade:
        columns = self.judge(answers, sum(reply.turned_away for reply in replies)).columns
        faulty = [answer for answer in answers if answer.get("fault") and answer["parsed"] != Flaw.CUT_OFF]
        columns["faults"] = dict(Counter(str(answer["parsed"]) for answer in faulty).most_common())
        if "score" not in columns or not faulty:
            return Grade(columns, answers)
        said_something = any(reply.text.strip() and reply.finish_reason != "length" for reply in replies)
        if said_something and not any(reply.tool_calls for reply in replies):
            # It may be a missing parser or a broken model, so the server fails, but with no score.
            columns = {name: value for name, value in columns.items() if not name.startswith("score")}
            columns["status"] = Status.CHECK_FAILED
            columns["error"] = (
                f"No reply held a tool call, so there is no score. The server needs a parser that fits its "
                f"model, which is {_ANY_PARSER}, and a chat template that shows the model its tools."
            )
        if columns["error"]:
            columns["error"] += " " + _summary(faulty, asked)
        return Grade(columns, answers)


def _fault_of(call: ToolCall, request: Json) -> Fault | None:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    tools = {tool["function"]["name"]: tool for tool in request["tools"]}
    if call.name not in tools:
        return Fault(Flaw.UNKNOWN_TOOL, f"it calls {call.name!r:.100}, which was not offered")
    choice = request.get("tool_choice")
    named = choice.get("function", {}).get("name") if isinstance(choice, dict) else None
    if named and call.name != named:
        return Fault(Flaw.WRONG_TOOL, f"it calls {call.name}, and tool_choice names {named}")
    try:
        arguments = msgspec.json.decode(call.arguments, type=Json)
    except (msgspec.DecodeError, TypeError, RecursionError):
        return Fault(
            Flaw.NOT_JSON, f"its arguments are not a JSON object in a string: {call.arguments!r:.100}"
        )
    try:
        error = best_match(validator_of(tools[call.name]).iter_errors(arguments))
    except (Unresolvable, RecursionError):
        raise UsageError(f"The schema of {call.name} has a reference that leads nowhere.") from None
    return error and Fault(Flaw.AGAINST_SCHEMA, f"in {call.name} at {error.json_path}, {error.message:.200}")


def _lost_call(reply: Reply, other: Reply) -> Fault | None:
    """Some models make one call a turn, but they then do so whether they are streamed or not."""
    if len(reply.tool_calls) >= len(other.tool_calls):
        return None
    return Fault(
        Flaw.LOST_CALL, f"it has {len(reply.tool_calls)} of the other reply's {len(other.tool_calls)} calls"
    )


def _summary(faulty: Sequence[GradedReply], asked: Sequence[ToolRequest]) -> str:
    counts = Counter(answer["parsed"] for answer in faulty)
    parts = []
    for flaw, count in counts.most_common():
        ways = {answer["streamed"] for answer in faulty if answer["parsed"] == flaw}
        only = (
            "" if len(ways) > 1 else " (only when streamed)" if True in ways else " (only when not streamed)"
        )
        parts.append(f"{count} {flaw}{only}")
    first = faulty[0]
    return f"Faults: {', '.join(parts)}. In the reply to {asked[first['question']].place}, {first['fault']}."


EVAL = ToolCalls
