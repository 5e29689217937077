"""What cannot work, found before any GPU is taken."""

from sweep.engines.base import as_word
from sweep.errors import UsageError
from sweep.plan.cells import Cell
from sweep.plan.config import Config
from sweep.plan.formula import Formula
from sweep.plan.recipe import Recipe
from sweep.plan.schema import LoadSettings
from sweep.plan.values import Load, Server

_NEEDS_RUNTIME = {"image": "a container runtime (runtime=container)", "requirements": "runtime=venv"}


def check_recipe(cell: Cell, recipe: Recipe, config: Config) -> None:
    _check_rules(cell, recipe, config)
    card, tp = cell.hardware, cell.layout.tp
    weights_gb = cell.model.weights_gb
    if weights_gb and card.memory_gb and card.gpus_per_node and weights_gb > tp * card.memory_gb:
        raise UsageError(
            f"{cell}: the weights ({weights_gb:g} GB) do not fit in {tp} GPUs of {card.memory_gb:g} GB."
        )
    if tp > card.gpus_per_node > 0 and tp % card.gpus_per_node:
        raise UsageError(f"{cell}: tp={tp} does not fill whole nodes of {card.gpus_per_node} GPUs.")
    kind = config.runtime.kind
    in_use = {"host": None, "venv": "requirements"}.get(kind, "image")
    for name, runtime in _NEEDS_RUNTIME.items():
        for key, layer in (("server", config.server), (f"arms.{cell.arm_name}", cell.arm)):
            if name != in_use and name in layer.model_fields_set and not (in_use and getattr(layer, in_use)):
                raise UsageError(f"{key}.{name} does nothing under runtime={kind}: it needs {runtime}.")


def _check_rules(cell: Cell, recipe: Recipe, config: Config) -> None:
    for name, rule in config.rules.items():
        if rule is None or not rule.when.holds(cell.facts) or (rule.unless and rule.unless.holds(cell.facts)):
            continue
        wanted = dict(recipe.engine.canonical(flag, value) for flag, value in rule.args.items())
        if all(_is(recipe.flags.get(flag), value) for flag, value in wanted.items()):
            sources = "".join(f" --{flag} comes from {recipe.origins[f'--{flag}'][-1]}." for flag in wanted)
            raise UsageError(f"{cell}: {rule.reason}{sources} (rules.{name})")


def _is(value: object, wanted: object) -> bool:
    return not isinstance(value, Formula) and as_word(value).lower() == as_word(wanted).lower()


def check_load(cell: Cell, server: Server, load: Load) -> None:
    settings = cell.load
    longest = int(cell.isl * settings.input_bounds[1]) + int(cell.osl * settings.output_bounds[1])
    if not load.file and server.context and longest > server.context:
        raise UsageError(
            f"{cell}: the context ({server.context} tokens) is shorter than the workload "
            f"(up to {longest} tokens in and out)."
        )
    random_tokens = settings.prompts != "file" and not load.chat_template
    realistic = settings.allow_raw_speculation or server.fixed_acceptance_length
    if server.speculative and random_tokens and not realistic:
        raise UsageError(
            f"{cell}: raw random prompts distort the acceptance rate of speculative decoding. "
            "Add load.chat_template=true, or insist with load.allow_raw_speculation=true."
        )
    if load.prompt_format == "ids" and load.api == "chat":
        raise UsageError("prompt_format=ids needs load.api=completions: the chat API takes only text.")
    if load.loadgen != "builtin":
        _check_engine_client(server, load, settings)


def _check_engine_client(server: Server, load: Load, settings: LoadSettings) -> None:
    name = f"loadgen={load.loadgen}"
    if server.engine not in (None, load.loadgen) and server.runtime.kind != "host":
        raise UsageError(f"{name} runs in the server's runtime, which holds {server.engine}.")
    is_vllm, ids = load.loadgen == "vllm", load.prompt_format == "ids"
    spreads = {low / high for low, high in (settings.input_bounds, settings.output_bounds)}
    cannot = {
        "send anything but plain random prompts": load.file or load.shared_prefix_tokens,
        "send these prompts as token ids": ids and (is_vllm or load.chat_template),
        "let a reply end early": is_vllm and not load.ignore_eos,
        "space requests evenly": not is_vllm and load.request_rate and load.arrival == "even",
        "spread input and output lengths differently": not is_vllm and len(spreads) > 1,
    }
    for what, wanted in cannot.items():
        if wanted:
            raise UsageError(f"{name} cannot {what}. loadgen=builtin can.")
