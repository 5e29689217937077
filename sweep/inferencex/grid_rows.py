"""Turns one line of an InferenceX search space, and the srt-slurm recipe that it names, into a grid row."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sweep.config.schema import Sizes
from sweep.engines import get_engine
from sweep.engines.base import Flags, Site
from sweep.engines.routers import NATIVE, get_router
from sweep.inferencex.agentic import offload_settings, session_load
from sweep.inferencex.entries import Line, MasterEntry, Workers
from sweep.inferencex.srt_slurm import SrtRecipe, find_recipe

# Ports, ranks and roles. srt-slurm replaces them at launch, and so does the runner.
_LAUNCH_FLAGS = {"disaggregation-mode", "disaggregation-bootstrap-port", "nccl-port", "headless", "connector"}
_LAUNCH_FLAGS |= {
    f"data-parallel-{name}" for name in ("address", "rpc-port", "size-local", "start-rank", "hybrid-lb")
}
_DCP_FLAGS = {"vllm": "decode-context-parallel-size", "sglang": "dcp-size"}
_ANYWHERE = Site("", "", 0, "")


class ImportedRow:
    """Raises ValueError, with the reason, for a line that cannot be run."""

    def __init__(self, entry: MasterEntry, line: Line, folders: Sequence[Path]) -> None:
        space = line.space
        self.line, self._entry, self._engine = line, entry, get_engine(entry.engine)
        self.sizes: dict[str, dict[str, Any]] = {}  # by worker role, without the sizes that are 1
        self.settings: dict[str, dict[str, Any]] = {}  # by role: `args`, `env` and so on
        self.notes: list[str] = []
        concurrency = space.conc_list or f"{space.conc_start}..{space.conc_end}"
        self._load: dict[str, Any] = {**line.lengths, "concurrency": concurrency}
        name = space.additional_settings.get("CONFIG_FILE")
        recipe = find_recipe(name, folders) if name else None
        self.has_flags = recipe is not None
        self.bundled_recipe: str | None = None  # the experiment whose recipe it gets instead
        self.speculates = self.offloads = self.has_flags  # where its line does; a recipe is what really runs
        if not line.lengths and (load := session_load(entry, (recipe and recipe.benchmark.env) or {})):
            self._load["load"] = load
        if recipe:
            self._take_recipe(recipe)
            return
        for role, workers in space.roles.items():
            self._take_layout(role, workers)
        if name:
            self.notes.append(f"{name} was not found. Give --recipes with a checkout of srt-slurm.")
        elif space.kv_offloading != "none":
            self._take_offload(folders)

    @property
    def missing(self) -> list[str]:
        """What the line's server does, and the row's flags do not."""
        space, missing = self.line.space, []
        if space.spec_decoding != "none" and not self.speculates:
            missing.append("speculative decoding")
        if space.kv_offloading != "none" and not self.offloads:
            backend = space.kv_offload_backend
            missing.append(f"KV offload to {backend.name if backend else space.kv_offloading}")
        return missing

    @property
    def name(self) -> str:
        """Such as `8k1k_tp8_ep8_mtp`, `8k1k_3p2d` or `agentic_tp4_dram`."""
        space, counts = self.line.space, self.line.lengths.values()
        lengths = "".join(f"{n // 1024}k" if n % 1024 == 0 else f"{n}_" for n in counts).rstrip("_")
        if sizes := self.sizes.get("aggregated"):
            words = ["dpa" if key == "dp_attention" else f"{key}{size}" for key, size in sizes.items()]
        else:
            words = ["{}p{}d".format(*(sizes.get("replicas", 1) for sizes in self.sizes.values()))]
        if space.spec_decoding != "none" and self.speculates:
            words.append("mtp")
        if space.kv_offloading != "none" and self.offloads:
            words.append("dram")
        return "_".join([lengths or "agentic", *words])

    def as_grid_row(self) -> dict[str, Any]:
        return self.sizes.get("aggregated", self.sizes) | self._load

    def _set_sizes(self, role: str, **sizes: Any) -> None:
        self.sizes[role] = {
            name: size for name, size in sizes.items() if name == "tp" or size is True or size > 1
        }
        if problem := Sizes.model_construct(**self.sizes[role]).problem:
            raise ValueError(problem)

    def _take_layout(self, role: str, workers: Workers) -> None:
        sizes = {"tp": workers.tp, "ep": workers.ep, "pp": workers.pp, "dp_attention": workers.dp_attn}
        self._set_sizes(role, replicas=workers.num_worker, **sizes)
        if workers.pcp_size > 1 and not self._engine.context_parallel_flag:
            raise ValueError(f"{self._engine.name} has no flag for pcp-size")
        flags = {
            _DCP_FLAGS[self._engine.name]: workers.dcp_size,
            self._engine.context_parallel_flag: workers.pcp_size,
        }
        self.settings[role] = {"args": {name: size for name, size in flags.items() if size > 1}}

    def _take_offload(self, folders: Sequence[Path]) -> None:
        offload, note = offload_settings(self._entry, self.line, folders)
        self.offloads = bool(offload)
        self.notes += [note] if note else []
        for settings in self.settings.values():
            for section, values in offload.items():
                settings[section] = settings.get(section, {}) | values

    def _take_recipe(self, recipe: SrtRecipe) -> None:
        """The recipe is what really runs, so its sizes win over the line's, which only label the results."""
        backend, resources, is_dynamo = recipe.backend, recipe.resources, self._entry.router != NATIVE
        if backend.type != self._engine.name or (recipe.frontend.type == "dynamo") != is_dynamo:
            raise ValueError(f"its recipe is for {backend.type} behind {recipe.frontend.type}'s frontend")
        counts = {"prefill": resources.prefill_workers, "decode": resources.decode_workers}
        if not all(counts.values()):
            counts = {"aggregated": resources.agg_workers}
        for role, replicas in counts.items():
            if not replicas:
                raise ValueError("its recipe needs prefill_workers and decode_workers, or agg_workers")
            flags = self._flags((backend.vllm_config or backend.sglang_config).get(role))
            if (connector := flags.get("connector", backend.connector)) not in (None, "none", "nixl"):
                raise ValueError(f"its recipe uses the connector {connector}, and only nixl is known")
            self._set_sizes(role, replicas=replicas, **_SIZES[backend.type](flags))
            left_out = _LAUNCH_FLAGS | self._engine.runner_flags | self._engine.layout_flag_names
            self.settings[role] = {
                "args": {name: value for name, value in flags.items() if name not in left_out},
                "env": self._env(getattr(backend, f"{role}_environment")),
                **(_dynamo_packages(recipe) if is_dynamo else {}),
            }
        if is_dynamo or sum(counts.values()) > 1:
            router = get_router(self._entry.router, self._engine.name)
            flags, left_out = self._flags(recipe.frontend.args), {*router.runner_flags, *router.no_retries}
            args = {name: value for name, value in flags.items() if name not in left_out}
            self.settings["router"] = {"args": args, "env": self._env(recipe.frontend.env)}
        if self.line.lengths:
            self._take_benchmark(recipe)
        given = self.line.space.additional_settings
        if given.get("SYNTHETIC_ACCEPTANCE") == "true" and "SYNTHETIC_ACCEPTANCE_LENGTH" in given:
            self._load["acceptance_length"] = float(given["SYNTHETIC_ACCEPTANCE_LENGTH"])
        self.notes += self._differences(recipe)

    def _take_benchmark(self, recipe: SrtRecipe) -> None:
        benchmark = recipe.benchmark
        workers = [settings["args"] for role, settings in self.settings.items() if role != "router"]
        is_speculative, bounds = (
            any(map(self._engine.speculation, workers)),
            [benchmark.random_range_ratio, 1],
        )
        load = {  # each setting, and the value that the inferencex workload already has
            "chat_template": (benchmark.use_chat_template, False),
            "allow_raw_speculation": (is_speculative and not benchmark.use_chat_template, False),
            "requests_per_user": (benchmark.num_prompts_mult, 10),
            "warmups_per_user": (benchmark.num_warmup_mult, 2),
            **dict.fromkeys(("input_bounds", "output_bounds"), (bounds, [0.8, 1])),
        }
        if changed := {name: value for name, (value, usual) in load.items() if value != usual}:
            self._load["load"] = changed
        if benchmark.req_rate not in (None, float("inf")):
            self._load["request_rate"] = benchmark.req_rate

    def _flags(self, written: Flags | None) -> dict[str, Any]:
        """srt-slurm leaves out a flag that is false, where we would write `--no-FLAG` for vLLM."""
        given = (flag for flag in (written or {}).items() if flag[1] is not False and flag[1] is not None)
        return dict(self._engine.canonical(*flag) for flag in given)

    def _env(self, written: dict[str, Any] | None) -> dict[str, Any]:
        engine, router = self._engine, get_router(self._entry.router, self._engine.name)
        left_out = {
            *engine.compile_cache_env(""),
            *engine.transfer_settings("prefill", _ANYWHERE, _ANYWHERE)[1],
            *router.launch_worker(engine, _ANYWHERE, _ANYWHERE).env,
        }
        return {name: value for name, value in (written or {}).items() if name not in left_out}

    def _differences(self, recipe: SrtRecipe) -> Iterator[str]:
        """What the recipe does and the row will not."""
        for settings in self.settings.values():
            for name, value in (settings["args"] | settings["env"]).items():
                if str(value).startswith(("/configs/", "/model")):
                    yield f"{name} names {value}, a path in srt-slurm's containers. Add it to `mounts`."
        if recipe.setup_script:
            yield f"srt-slurm first runs {recipe.setup_script} in the image, and that is left out."
        if recipe.backend.kv_events_config:
            yield "its kv_events_config is left out."
        if tokenizer := recipe.benchmark.custom_tokenizer:
            yield f"its prompts are made with {tokenizer}, and ours with the checkpoint's own tokenizer."
        if self._entry.router == NATIVE:
            return
        if not _dynamo_packages(recipe):
            yield "its recipe names no release of Dynamo, so it gets the one in conf/router/dynamo.yaml."
        if ".dev" in (version := recipe.dynamo.version or recipe.dynamo.wheel or ""):
            yield f"Dynamo {version} is a development build, which may be only on NVIDIA's package index."
        if recipe.frontend.enable_multiple_frontends:
            yield "srt-slurm starts several frontends behind nginx, and we start one."
        if recipe.dynamo.request_plane != "tcp":
            yield f"Dynamo's requests go over TCP, not over {recipe.dynamo.request_plane}."


def _dynamo_packages(recipe: SrtRecipe) -> dict[str, list[str]]:
    if not recipe.dynamo.install:  # the image has Dynamo
        return {"packages": []}
    version = recipe.dynamo.version or recipe.dynamo.wheel
    return {"packages": [f"ai-dynamo=={version}", f"ai-dynamo-runtime=={version}"]} if version else {}


def _size(flags: Flags, name: str) -> int:
    if not (text := str(flags.get(name, 1))).isdecimal() or not int(text):
        raise ValueError(f"its recipe's {name} should be a whole number above 0, not {text}")
    return int(text)


def _vllm_sizes(flags: Flags) -> dict[str, Any]:
    tp, pp, dp = (_size(flags, f"{kind}-parallel-size") for kind in ("tensor", "pipeline", "data"))
    ep = tp * dp if flags.get("enable-expert-parallel") else 1
    if tp == 1 and dp > 1:
        return {"tp": dp, "ep": ep, "pp": pp, "dp_attention": True}
    return {"tp": tp, "ep": ep, "pp": pp, "dp": dp}


def _sglang_sizes(flags: Flags) -> dict[str, Any]:
    tp, ep, pp, dp = (_size(flags, name) for name in ("tp", "ep-size", "pp-size", "dp-size"))
    if flags.get("moe-a2a-backend", "none") != "none":  # SGLang then raises ep-size to tp
        ep = tp
    ranks = _size(flags, "attn-dp-size") * (dp if flags.get("enable-dp-attention") else 1)
    if ranks == 1:
        return {"tp": tp, "ep": ep, "pp": pp, "dp": dp}
    if ranks != tp:
        raise ValueError(f"its recipe has {ranks} attention ranks on {tp} GPUs, and dp_attention gives {tp}")
    return {"tp": tp, "ep": ep, "pp": pp, "dp_attention": True}


_SIZES = {"vllm": _vllm_sizes, "sglang": _sglang_sizes}
