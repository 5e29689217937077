"""Turns one line of an InferenceX search space, and the srt-slurm recipe that it names, into grid rows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from sweep.config.formula import map_values
from sweep.config.schema import Sizes
from sweep.engines import get_engine
from sweep.engines.base import Layout, Site, as_mapping
from sweep.engines.routers import NATIVE, get_router
from sweep.engines.routers.dynamo import tested_packages, vllm_for
from sweep.inferencex.acceptance import drafting, find_curves, golden_length
from sweep.inferencex.agentic import dram_budget, offload_settings, session_load
from sweep.inferencex.entries import Line, MasterEntry, Workers
from sweep.inferencex.formats import unknown_format
from sweep.inferencex.lone_recipes import is_image
from sweep.inferencex.srt_slurm import Role, Service, SrtRecipe
from sweep.inferencex.variants import recipes_of

# Ports, ranks and roles. srt-slurm replaces them at launch, and so does the runner.
_LAUNCH_FLAGS = {"disaggregation-mode", "disaggregation-bootstrap-port", "nccl-port", "headless", "connector"}
_LAUNCH_FLAGS |= {
    f"data-parallel-{name}" for name in ("address", "rpc-port", "size-local", "start-rank", "hybrid-lb")
}
_DCP_FLAGS = {"vllm": "decode-context-parallel-size", "sglang": "dcp-size"}
_ANYWHERE = Site("", "", 0, "")
_WORKSPACE = "/infmax-workspace/"  # where InferenceX mounts its checkout
# A value that InferenceX fills in at launch. It stands alone, or as a string inside a JSON flag.
_REFERENCE = re.compile(r'(?:^|")@(?P<kind>[a-z]+)\.(?P<name>[a-z-]+)(?:$|")')
_KV_STORES = ("mooncake", "lmcache")


def rows_of(entry: MasterEntry, line: Line, folders: Sequence[Path]) -> list["ImportedRow"]:
    """One row for each set of flags that the line's concurrencies have."""
    rows: list[ImportedRow] = []
    for part, recipe in recipes_of(entry, line, folders):
        row = ImportedRow(entry, part, recipe, folders)
        if same := next(filter(row.differs_only_in_concurrency, rows), None):
            same.concurrency = [*same.concurrency, *row.concurrency]
        else:
            rows.append(row)
    for row in rows:
        row.is_part_of_line = len(rows) > 1
    return rows


class ImportedRow:
    """Raises ValueError, with the reason, for a line that cannot be run."""

    def __init__(
        self, entry: MasterEntry, line: Line, recipe: SrtRecipe | None, folders: Sequence[Path]
    ) -> None:
        space = line.space
        self.line, self._entry, self._engine, self._folders = line, entry, get_engine(entry.engine), folders
        self.sizes: dict[str, dict[str, Any]] = {}  # by worker role, without the sizes that are 1
        self.settings: dict[str, dict[str, Any]] = {}  # by role: `args`, `env` and so on
        self.notes: list[str] = []
        self.concurrency: Any = space.conc_list or f"{space.conc_start}..{space.conc_end}"
        self.is_part_of_line = False
        self._keys: dict[str, Any] = {}  # the grid row's, besides its sizes, lengths and concurrency
        self._lost: list[str] = []  # what the recipe does, and cannot be imported
        self.has_flags = recipe is not None
        self.router = entry.router
        self.bundled_recipe: str | None = None  # the experiment whose recipe it gets instead
        self.speculates = self.offloads = self.has_flags  # where its line does; a recipe is what really runs
        if not line.lengths and (load := session_load(entry, recipe.client_env if recipe else {})):
            self._keys["load"] = load
        if recipe:
            self._take_recipe(recipe)
            return
        for role, workers in space.roles.items():
            self._take_layout(role, workers)
        if space.recipe_name:
            self.notes.append(f"{space.recipe_name} was not found. Give --recipes a checkout that has it.")
        elif space.kv_offloading == "dram":
            self._take_offload()

    @property
    def missing(self) -> list[str]:
        """What the line's server does, and the row's flags do not."""
        space, missing = self.line.space, []
        if space.spec_decoding != "none" and not self.speculates:
            missing.append("speculative decoding")
        if space.kv_offloading != "none" and not self.offloads:
            backend = space.kv_offload_backend
            missing.append(f"KV offload to {backend.name if backend else space.kv_offloading}")
        return [*missing, *self._lost]

    @property
    def name(self) -> str:
        """Such as `8k1k_tp8_ep8_mtp`, `8k1k_3p2d` or `agentic_tp4_dram_c16`."""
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
        if self.is_part_of_line:
            words.append(f"c{self.concurrency[0]}")
        return "_".join([lengths or "agentic", *words])

    def as_grid_row(self) -> dict[str, Any]:
        sizes = self.sizes.get("aggregated", self.sizes)
        return sizes | self.line.lengths | {"concurrency": self.concurrency} | self._keys

    def differs_only_in_concurrency(self, other: "ImportedRow") -> bool:
        compared = ("router", "sizes", "settings", "notes", "missing", "_keys")
        return all(getattr(self, name) == getattr(other, name) for name in compared)

    def _set_sizes(self, role: str, **sizes: Any) -> None:
        self.sizes[role] = {
            name: size for name, size in sizes.items() if name == "tp" or size is True or size > 1
        }
        if problem := Sizes.model_construct(**self.sizes[role]).problem:
            raise ValueError(problem)

    def _layout(self, role: str) -> Layout:
        return Sizes.model_construct(**self.sizes[role]).layout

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

    def _take_offload(self) -> None:
        offload, note = offload_settings(self._entry, self.line, self._folders)
        self.offloads = bool(offload)
        self.notes += [note] if note else []
        for settings in self.settings.values():
            for section, values in offload.items():
                settings[section] = settings.get(section, {}) | values

    def _take_recipe(self, recipe: SrtRecipe) -> None:
        """The recipe is what really runs. The entry's sizes and router only label the results."""
        self.router = "dynamo" if recipe.frontend.type == "dynamo" else NATIVE
        for name, role in recipe.workers.items():
            self._set_sizes(name, replicas=role.workers, **recipe.sizes(role))
            self.settings[name] = self._worker_settings(recipe, role)
        self._take_router(recipe)
        self._take_placement(recipe)
        self._take_services(recipe)
        if self.line.lengths:
            self._take_benchmark(recipe)
        self._take_acceptance_length(recipe)
        self.notes += self._differences(recipe)

    def _worker_settings(self, recipe: SrtRecipe, role: Role) -> dict[str, Any]:
        flags = recipe.flags(role.args)
        connector = flags.get("connector", recipe.engine.connector)
        if as_mapping(connector):
            flags = {"kv-transfer-config": connector} | flags
        elif connector not in (None, "null", "none", "nixl"):
            raise ValueError(f"its recipe uses the connector {connector}, and only nixl is known")
        left_out = _LAUNCH_FLAGS | self._engine.runner_flags | self._engine.layout_flag_names
        settings: dict[str, Any] = {
            "args": self._filled_in({name: value for name, value in flags.items() if name not in left_out}),
            "env": self._env((role.env or {}) | (recipe.environment or {})),
        }
        if mounts := self._mounts([*settings["args"].values(), *settings["env"].values()]):
            settings["mounts"] = mounts
        if role.container and is_image(role.container):
            settings["image"] = role.container.replace("#", "/")
        elif role.container:
            self.notes.append(f"a role's own container, {role.container}, is not an image and is left out.")
        if self.router != NATIVE:
            settings |= self._dynamo_packages(recipe)
        elif recipe.engine.vllm_serve_binary != "vllm":
            settings["command"] = [recipe.engine.vllm_serve_binary, "serve"]
        return settings

    def _dynamo_packages(self, recipe: SrtRecipe) -> dict[str, list[str]]:
        if not recipe.dynamo.install:  # the image has Dynamo
            return {"packages": []}
        if not (version := recipe.dynamo.release):
            self.notes.append(
                "its recipe names no release of Dynamo, so it gets the one in conf/router/dynamo.yaml."
            )
            return {}
        if not (packages := tested_packages(version, self._engine.name)):
            raise ValueError(f"it needs Dynamo {version}, and no release of that series has been tested")
        if f"ai-dynamo=={version}" not in packages:
            self.notes.append(f"it gets {packages[0]}, the tested release, in place of Dynamo {version}.")
        if self._engine.name == "vllm" and not self._entry.image:
            return {"packages": packages, "requirements": [f"vllm=={vllm_for(packages)}", "nixl"]}
        return {"packages": packages}

    def _take_router(self, recipe: SrtRecipe) -> None:
        is_native = self.router == NATIVE
        if is_native and sum(role.workers for role in recipe.workers.values()) == 1:
            if not recipe.frontend.type.endswith("-router"):
                return
            self._keys["routed"] = True  # so that a session stays on one data-parallel rank
        router = get_router(self.router, self._engine.name)
        flags, left_out = recipe.flags(recipe.frontend.args), {*router.runner_flags, *router.no_retries}
        args = {name: value for name, value in flags.items() if name not in left_out}
        if is_native:
            args.setdefault("policy", None)  # the router's own default, in place of ours
        layouts = list(map(self._layout, self.sizes))
        ranks = {each.dp_ranks if each.gpus <= recipe.resources.gpus_per_node else 1 for each in layouts}
        if router.name == "vllm-router" and min(ranks) == max(ranks) > 1:  # srt-slurm adds this flag
            args.setdefault("intra-node-data-parallel-size", max(ranks))
        self.settings["router"] = {"args": self._filled_in(args), "env": self._env(recipe.frontend.env)}

    def _take_placement(self, recipe: SrtRecipe) -> None:
        """Unless it is told otherwise, srt-slurm keeps prefill and decode workers on different nodes."""
        workers, engine = recipe.workers, recipe.engine
        if recipe.resources.spread_workers and sum(role.workers for role in workers.values()) > 1:
            self._keys["spread_workers"] = True
        elif "decode" in workers and workers["decode"].nodes != "colocate":
            gpus = sum(role.workers * self._layout(name).gpus for name, role in workers.items())
            may_share = (
                gpus <= recipe.resources.gpus_per_node or engine.allow_prefill_decode_colocation_across_nodes
            )
            if not (engine.allow_prefill_decode_colocation and may_share):
                self._keys["spread_workers"] = "by_role"

    def _take_services(self, recipe: SrtRecipe) -> None:
        """A store of KV runs beside the workers, which cannot offload without it."""
        services = [each for each in recipe.services if each.enabled and not _is_infrastructure(each)]
        names = [each.name or each.type for each in services]
        stores = [store for store in _KV_STORES if any(store in each.name + each.type for each in services)]
        if recipe.engine.mooncake_kv_store is not None:
            stores.append("mooncake")
        if self.line.space.kv_offloading != "none" and (stores or services):
            self.offloads = False
        else:
            self._lost += [f"KV offload to {store}" for store in stores]
        self.notes += [f"srt-slurm also starts the service {name}, and that is left out." for name in names]

    def _take_benchmark(self, recipe: SrtRecipe) -> None:
        """InferenceX's own client reads its settings from the environment, and sa-bench from the keys."""
        benchmark, env = recipe.benchmark, recipe.client_env
        has_template = benchmark.use_chat_template
        if "USE_CHAT_TEMPLATE" in env:
            has_template = str(env["USE_CHAT_TEMPLATE"]).lower() == "true"
        elif self.line.space.is_single_node and benchmark.type != "sa-bench":
            has_template = recipe.speculates
        is_chat = env.get("CLIENT_BACKEND") == "openai-chat"
        bounds = [float(env.get("RANDOM_RANGE_RATIO", benchmark.random_range_ratio)), 1]
        load = {  # each setting, and the value that the inferencex workload already has
            "api": ("chat" if is_chat else "completions", "completions"),
            "chat_template": (has_template and not is_chat, False),
            "allow_raw_speculation": (recipe.speculates and not (has_template or is_chat), False),
            "requests_per_user": (benchmark.num_prompts_mult, 10),
            "warmups_per_user": (benchmark.num_warmup_mult, 2),
            **dict.fromkeys(("input_bounds", "output_bounds"), (bounds, [0.8, 1])),
        }
        if changed := {name: value for name, (value, usual) in load.items() if value != usual}:
            self._keys["load"] = changed
        if "NUM_PROMPTS" in env:
            self._keys["num_requests"] = int(env["NUM_PROMPTS"])
        if benchmark.req_rate not in (None, float("inf")):
            self._keys["request_rate"] = benchmark.req_rate

    def _take_acceptance_length(self, recipe: SrtRecipe) -> None:
        """Since schema 2, InferenceX fixes it for every agentic point. Before, a line asked for that."""
        given = self.line.space.additional_settings
        if given.get("SYNTHETIC_ACCEPTANCE") == "true" and "SYNTHETIC_ACCEPTANCE_LENGTH" in given:
            self._keys["acceptance_length"] = float(given["SYNTHETIC_ACCEPTANCE_LENGTH"])
            return
        *_, last = recipe.workers.values()
        draft = drafting(recipe.flags(last.args))
        if self.line.lengths or recipe.schema < 2 or not draft or draft.get("enable_adaptive_verification"):
            return
        if not (curves := find_curves(self._folders)):
            self.notes.append(
                "InferenceX fixes its acceptance length, but golden_al_distribution was not found, so the "
                "drafts are really verified. Give --recipes with a checkout of InferenceX."
            )
        elif length := golden_length(curves, self._entry.model_prefix or "", draft):
            self._keys["acceptance_length"] = length
        else:
            self._lost.append("fixed acceptance length")

    def _env(self, written: dict[str, Any] | None) -> dict[str, Any]:
        engine, router = self._engine, get_router(self.router, self._engine.name)
        left_out = {
            *engine.compile_cache_env(""),
            *engine.transfer_settings("prefill", _ANYWHERE, _ANYWHERE)[1],
            *router.launch_worker(engine, _ANYWHERE, _ANYWHERE).env,
        }
        return self._filled_in(
            {name: value for name, value in (written or {}).items() if name not in left_out}
        )

    def _filled_in(self, settings: dict[str, Any]) -> dict[str, Any]:
        """`@dram.NAME` is a share of the node's memory. `@fabric.NAME` is a fact of their own network."""

        def share(reference: re.Match[str]) -> str:
            shares, note = dram_budget(self._entry, self.line, self._folders)
            if reference["kind"] != "dram" or reference["name"] not in shares:
                raise unknown_format(f"its recipe has the value @{reference['kind']}.{reference['name']}")
            self.notes += [note] if note else []
            return str(shares[reference["name"]])

        def filled_in(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            text = _REFERENCE.sub(share, value)
            return int(text) if _REFERENCE.fullmatch(value) else text

        theirs = [name for name, value in settings.items() if "@fabric." in str(value)]
        self.notes += [f"{name} depends on the cluster's network, and is left out." for name in theirs]
        return {name: map_values(value, filled_in) for name, value in settings.items() if name not in theirs}

    def _mounts(self, values: Sequence[Any]) -> list[str]:
        """A flag may name a file of InferenceX's checkout, such as a chat template."""
        mounts = []
        for inside in (PurePosixPath(value) for value in values if str(value).startswith(_WORKSPACE)):
            files = (folder / inside.relative_to(_WORKSPACE) for folder in self._folders)
            if ".." not in inside.parts and (file := next(filter(Path.is_file, files), None)):
                mounts.append(f"{file.absolute().parent}:{inside.parent}")
            else:
                self.notes.append(f"{inside} is not in InferenceX's checkout. Add its folder to `mounts`.")
        return list(dict.fromkeys(mounts))

    def _differences(self, recipe: SrtRecipe) -> Iterator[str]:
        """What the recipe does and the row will not."""
        for settings in self.settings.values():
            for name, value in (settings["args"] | settings["env"]).items():
                if str(value).startswith(("/configs/", "/model", "/logs")):
                    yield f"{name} names {value}, a path in srt-slurm's containers. Add it to `mounts`."
        if recipe.setup_script:
            yield f"srt-slurm first runs {recipe.setup_script} in the image, and that is left out."
        if recipe.host_setup:
            yield "srt-slurm first runs its host_setup on each node, and that is left out."
        if any(role.kv_events for role in recipe.workers.values()):
            yield "its KV events are left out."
        if tokenizer := recipe.benchmark.custom_tokenizer:
            yield f"its prompts are made with {tokenizer}, and ours with the checkpoint's own tokenizer."
        if self.router == NATIVE:
            return
        if recipe.dynamo.sidecar or any(role.sidecar for role in recipe.workers.values()):
            yield "its engines run inside Dynamo's own workers, and not beside its sidecars."
        if recipe.frontend.worker_selection:
            yield "its frontend's worker_selection is left out."
        if recipe.frontend.enable_multiple_frontends:
            yield "srt-slurm starts several frontends behind nginx, and we start one."
        if recipe.dynamo.request_plane != "tcp":
            yield f"Dynamo's requests go over TCP, not over {recipe.dynamo.request_plane}."


def _is_infrastructure(service: Service) -> bool:
    """The runner has its own discovery and its own monitoring."""
    kind = service.name if service.type == "generic" else service.type
    return kind in ("etcd", "nats") or kind.endswith("-exporter")
