"""Finds the loads that cannot work on their servers, before any GPU is taken."""

from collections.abc import Iterator
from math import prod

from sweep.model.load import Load
from sweep.model.server import Server
from sweep.plan.cells import Cell
from sweep.plan.sessions.refusals import session_problems

MAX_REQUEST_PIXELS = 2**27  # about 100 MB of JPEG


def load_problems(cell: Cell, server: Server, load: Load) -> Iterator[str]:
    settings, context = cell.load, server.context
    if load.plays_sessions:
        yield from session_problems(load)
    longest = int(cell.isl * settings.input_bounds[1]) + int(cell.osl * settings.output_bounds[1])
    if not load.file and context and longest > context:
        yield f"{cell}: prompt and reply need up to {longest} tokens, over the context ({context} tokens)."
    random_tokens = settings.prompts != "file" and not load.chat_template
    realistic = settings.allow_raw_speculation or server.fixed_acceptance_length
    if server.speculative and random_tokens and not realistic:
        yield (
            f"{cell}: raw random prompts distort the acceptance rate of speculative decoding. "
            "Add load.chat_template=true, or add load.allow_raw_speculation=true to measure them anyway."
        )
    if load.prompt_format == "ids" and load.api == "chat":
        yield "prompt_format=ids needs load.api=completions, because the chat API takes only text."
    if load.prompt_format == "ids" and (router := server.routed_by) and not router.takes_token_ids:
        yield f"{cell}: {router.name} refuses prompts that are token ids. Add prompt_format=text."
    if load.measure == "steady" and load.trace_speed:
        yield "A trace's own pace has no steady state. With load.measure=steady, add load.pace=closed."
    if load.measure != "steady" and load.tolerance != Load.tolerance:
        yield "load.tolerance needs load.measure=steady."
    if load.prompt_format == "ids" and load.file and load.file.needs_chat_api:
        yield f"{load.file.path} has tools, images or template settings, which prompt_format=ids cannot send."
    if load.images and load.file and load.file.kind == "prompts":
        yield "load.images adds images to random prompts. A prompt file's lines hold their own."
    elif load.images and load.api != "chat":
        yield "load.images needs load.api=chat, because the completions API takes no images."
    if (pixels := load.images * prod(load.image_size)) > MAX_REQUEST_PIXELS:
        yield (
            f"load.images x load.image_size is {pixels:,} pixels, and a request may have "
            f"{MAX_REQUEST_PIXELS:,}, which is the limit."
        )
    if not load.file:
        yield from _lengths_that_the_body_changes(cell)
    if load.loadgen != "builtin":
        yield from _engine_client_problems(cell, server, load)


def _lengths_that_the_body_changes(cell: Cell) -> Iterator[str]:
    """`isl` and `osl` label the rows, so they have to be what is sent."""
    body, (shortest, longest) = cell.load.body, cell.load.output_bounds
    for key in filter(body.get, ("max_tokens", "max_completion_tokens")):
        if not body[key] == cell.osl * shortest == cell.osl * longest:
            yield (
                f"load.body.{key} would replace the length of the replies, in rows that say osl={cell.osl}. "
                f"Set osl={body[key]} in its place."
            )
    kept = body.get("truncate_prompt_tokens")
    if isinstance(kept, int) and 0 < kept < int(cell.isl * cell.load.input_bounds[1]):
        yield (
            f"load.body.truncate_prompt_tokens would cut the prompts, in rows that say isl={cell.isl}. "
            f"Set isl={kept} in its place."
        )


def _engine_client_problems(cell: Cell, server: Server, load: Load) -> Iterator[str]:
    name = f"loadgen={load.loadgen}"
    if server.engine not in (None, load.loadgen) and server.runtime.kind != "host":
        yield f"{name} runs in the server's runtime, which has only {server.engine}. Use loadgen=builtin."
    is_vllm, ids = load.loadgen == "vllm", load.prompt_format == "ids"
    spreads = {low / high for low, high in (cell.load.input_bounds, cell.load.output_bounds)}
    cannot = {
        "send anything but plain random prompts": load.file or load.shared_prefix_tokens or load.images,
        "add load.body or load.headers": load.body != "{}" or load.headers,
        "use a route outside /v1": server.url and server.url.endswith("/completions"),
        "send these prompts as token ids": ids and (is_vllm or load.chat_template),
        "measure for a time or until a point is steady": load.open_ended,
        "let a reply end early": is_vllm and not load.ignore_eos,
        "space requests evenly": not is_vllm and load.request_rate and load.arrival == "even",
        "spread input and output lengths differently": not is_vllm and len(spreads) > 1,
    }
    yield from (f"{name} cannot {what}. Use loadgen=builtin." for what, wanted in cannot.items() if wanted)
