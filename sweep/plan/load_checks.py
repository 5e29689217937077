"""Finds the loads that cannot work, the settings that do nothing, and the requests that may surprise."""

from collections.abc import Iterable, Iterator
from math import prod

from sweep.config.compose import Written
from sweep.config.kinds import TARGET
from sweep.config.load_settings import EXACT_COUNTS
from sweep.config.run import Config
from sweep.model import Load, Point, Server
from sweep.model.load import LoadSettings
from sweep.plan.cells import Cell
from sweep.workloads.base import workload_of

MAX_REQUEST_PIXELS = 2**27  # about 100 MB of JPEG
_SHORT_KEYS = ("isl", "osl", "num_requests", "warmup_requests")  # these can be given without `load.`
_FOR_PLANNING = {"name", TARGET, "prompts", *EXACT_COUNTS, *EXACT_COUNTS.values()}  # and no kind's own

Reasons = dict[str, str]  # by key


def load_problems(cell: Cell, server: Server, load: Load) -> Iterator[str]:
    workload = workload_of(load)
    yield from workload.problems(load)
    if load.input_tokens:
        yield from _length_problems(cell, server)
    is_realistic = workload.has_own_text or workload.templated or server.fixed_acceptance_length
    if server.speculative and not (is_realistic or workload.allow_raw_speculation):
        yield (
            f"{cell}: raw random prompts distort the acceptance rate of speculative decoding. "
            "Add load.chat_template=true, or add load.allow_raw_speculation=true to measure them anyway."
        )
    if workload.prompt_format == "ids":
        if workload.api == "chat":
            yield "prompt_format=ids needs load.api=completions, because the chat API takes only text."
        router = server.routed_by
        if router and not router.takes_token_ids:
            yield f"{cell}: {router.name} refuses prompts that are token ids. Add prompt_format=text."
    if not load.is_steady and workload.changed(["tolerance"]):
        yield "load.tolerance needs load.measure=steady."
    if workload.images and workload.api != "chat":
        yield "load.images needs load.api=chat, because the completions API takes no images."
    pixels = workload.images * prod(workload.image_size)
    if pixels > MAX_REQUEST_PIXELS:
        yield (
            f"load.images x load.image_size is {pixels:,} pixels, and a request may have "
            f"{MAX_REQUEST_PIXELS:,}, which is the limit."
        )
    if load.loadgen != "builtin":
        yield from _engine_client_problems(server, load, workload)


def _length_problems(cell: Cell, server: Server) -> Iterator[str]:
    """`isl` and `osl` label the rows, so they have to be what is sent."""
    body, (shortest, longest) = cell.load.body, cell.load.output_bounds
    prompt = int(cell.isl * cell.load.input_bounds[1])
    total, context = prompt + int(cell.osl * longest), server.context
    if context and total > context:
        yield f"{cell}: prompt and reply need up to {total} tokens, over the context ({context} tokens)."
    for key in filter(body.get, ("max_tokens", "max_completion_tokens")):
        if not body[key] == cell.osl * shortest == cell.osl * longest:
            yield (
                f"load.body.{key} would replace the length of the replies, in rows that say osl={cell.osl}. "
                f"Set osl={body[key]} in its place."
            )
    kept = body.get("truncate_prompt_tokens")
    if isinstance(kept, int) and 0 < kept < prompt:
        yield (
            f"load.body.truncate_prompt_tokens would cut the prompts, in rows that say isl={cell.isl}. "
            f"Set isl={kept} in its place."
        )


def _engine_client_problems(server: Server, load: Load, settings: LoadSettings) -> Iterator[str]:
    name = f"loadgen={load.loadgen}"
    if server.engine not in (None, load.loadgen) and server.runtime.kind != "host":
        yield f"{name} runs in the server's runtime, which has only {server.engine}. Use loadgen=builtin."
    is_vllm, ids = load.loadgen == "vllm", settings.prompt_format == "ids"
    spreads = {low / high for low, high in (settings.input_bounds, settings.output_bounds)}
    cannot = {
        "send anything but plain random prompts": load.own_content or settings.images,
        "add load.body or load.headers": settings.body or settings.sent_headers,
        "use a route outside /v1": server.url and server.url.endswith("/completions"),
        "send these prompts as token ids": ids and (is_vllm or settings.templated),
        "measure for a time or until a point is steady": load.open_ended,
        "let a reply end early": is_vllm and not settings.ignore_eos,
        "space requests evenly": not is_vllm and load.request_rate and settings.arrival == "even",
        "spread input and output lengths differently": not is_vllm and len(spreads) > 1,
    }
    yield from (f"{name} cannot {what}. Use loadgen=builtin." for what, wanted in cannot.items() if wanted)


def unused_load_settings(
    loads: Iterable[tuple[Cell, Load]], config: Config, written: Written
) -> Iterator[str]:
    """A setting that suits only some of the rows or workloads is no mistake, unless another overrides it."""
    notes: dict[str, None] = {}
    unsuited: dict[str, str] = {}
    used = set()
    for cell, load in {(cell.workload, cell.row_name): (cell, load) for cell, load in loads}.values():
        in_workload = {key: f"workload.{cell.workload}.{key}" for key in cell.load.given()}
        given = {key: name for key, name in in_workload.items() if name in written}
        given |= {key: f"load.{key}" for key in (*cell.row.load.given(), *config.load.given())}
        overridden = {key: why for key, why in _overridden(cell, config).items() if key in given}
        notes |= dict.fromkeys(f"{given[key]} does nothing {why}" for key, why in overridden.items())
        given |= {key: key for key in ("isl", "osl") if getattr(config, key)}
        reasons = _unsuited(cell, load, config)
        unsuited |= {name: reasons[key] for key, name in given.items() if key in reasons}
        used |= {name for key, name in given.items() if key not in reasons}
    yield from notes
    yield from (f"{name} does nothing, because {why}." for name, why in unsuited.items() if name not in used)


def _overridden(cell: Cell, config: Config) -> Reasons:
    reasons = {
        key: f"where {key} is also given. To change every row, set {key} in its place."
        for key in _SHORT_KEYS
        if getattr(cell.swept, key) is not None
    }
    for per_user, exact in EXACT_COUNTS.items():
        if getattr(cell.load, exact) is not None:
            reasons[per_user] = f"where {exact} gives the exact number."
    if TARGET in cell.load.given():
        reasons["prompts"] = "where _target_ names the workload's class."
    if not config.simulated:
        return reasons
    sizes = (*EXACT_COUNTS, *EXACT_COUNTS.values())
    return reasons | dict.fromkeys(sizes, "in a rehearsal, which sends only a few requests.")


def _unsuited(cell: Cell, load: Load, config: Config) -> Reasons:
    workload = workload_of(load)
    foreign = cell.load.given().keys() - type(workload).model_fields.keys() - _FOR_PLANNING
    reasons = dict.fromkeys(foreign, f"workload={cell.workload} has no such setting")
    if not load.concurrency:
        reasons["requests_per_user"] = "an open loop with no concurrency has no users"
    if load.is_steady:
        reasons |= dict.fromkeys(EXACT_COUNTS, "load.measure=steady sets the counts")
    elif workload.duration_s:
        reasons["requests_per_user"] = "load.duration_s ends each point"
    if not load.request_rate:
        reasons["arrival"] = "there is no request_rate"
    if not workload.images:
        reasons["image_size"] = "load.images is 0"
    if config.loadgen != "builtin":
        ours = ("client_processes", "running_usage", "max_prompt_error", "sample_s")
        reasons |= dict.fromkeys(ours, f"loadgen={config.loadgen} has no such setting")
    return reasons | workload.unused_settings()


def request_notes(points: Iterable[Point], config: Config) -> Iterable[str]:
    return dict.fromkeys(note for point in points for note in _notes_on(point, config))


def _notes_on(point: Point, config: Config) -> Iterator[str]:
    load, workload, available = point.load, workload_of(point.load), point.requests.available
    yield from workload.notes()
    if file := workload.data:
        if available and not load.open_ended and point.requests.at_least > available:
            yield f"num_requests is lowered to {available}, because {file.path} holds no more requests."
        if file.models not in ((), (point.server.served_name,)) and "model" not in workload.body:
            yield (
                f"{file.path} names the model of its requests ({', '.join(file.models[:5])}). "
                "To send them all to the server's own model instead, add +load.body.model=null."
            )
    least = workload.body.get("min_tokens")
    if load.output_tokens and isinstance(least, int) and least > load.output_tokens[0]:
        yield "load.body.min_tokens is lowered to osl in the requests that ask for a shorter reply."
    routes = {"completions"} if workload.prompt_format == "ids" else workload.routes
    if config.url_api == "chat" and "completions" in routes:
        yield "url names the chat route, but load.api or prompt_format chooses the completions route."
    if config.url_api == "completions" and "chat" in routes:
        yield "url names the completions route, but requests with messages go to the chat route beside it."
