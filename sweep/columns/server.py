"""The columns that points, evals and boots share: which server it was, how it ended and where it ran."""

from datetime import datetime
from typing import Annotated, TypedDict, final

from sweep.columns.column import Column


class RowId(TypedDict):
    row_id: Annotated[str, Column("Identifies this row, and names its file of requests or answers.")]


class WorkerColumns(TypedDict):
    """One item of the column `workers`. Each field means what the column of that name means."""

    role: str
    gpus: int
    nodes: int
    tp: int
    ep: int
    pp: int
    dp: int
    dp_attention: bool
    argv: list[str]
    env: dict[str, str]
    image: str | None


class ProcessColumns(TypedDict):
    """One item of the column `deployment_processes`."""

    name: str
    role: str
    node: str
    url: str | None
    set_up: list[list[str]]


class ServerColumns(TypedDict):
    """The server, as it was planned."""

    server_id: Annotated[str, Column("Identifies the server together with its repeat.")]
    recipe_id: Annotated[
        str, Column("Identifies the server's command, environment and image. All repeats share it.")
    ]
    experiment: Annotated[str, Column("The experiment's name.")]
    arm: Annotated[str, Column("The first name in `arms`.")]
    arms: Annotated[list[str], Column("Every arm that the row stands for. Arms with one server share rows.")]
    repeat: Annotated[int, Column("Which repeat this is, counted from 0.")]
    model: Annotated[str, Column("The checkpoint.")]
    precision: Annotated[str | None, Column("The precision of the weights, such as `fp8`.")]
    hardware: Annotated[str | None, Column("The GPU type, such as `h200`.")]
    engine: Annotated[str | None, Column("The engine, such as `vllm`.")]
    tp: Annotated[int | None, Column("The tensor-parallel size.")]
    ep: Annotated[int | None, Column("The expert-parallel size.")]
    pp: Annotated[int | None, Column("The pipeline-parallel size.")]
    dp: Annotated[int | None, Column("The data-parallel size within one worker.")]
    dp_attention: Annotated[bool | None, Column("Whether attention is data-parallel.")]
    replicas: Annotated[
        int | None,
        Column("How many equal workers there are. With prefill and decode, all six sizes are null."),
    ]
    prefill_gpus: Annotated[int | None, Column("The GPUs of all prefill workers. Null if there are none.")]
    decode_gpus: Annotated[int | None, Column("The GPUs of all decode workers. Null if there are none.")]
    workers: Annotated[
        list[WorkerColumns] | None,
        Column(
            "Each worker's `role` (`aggregated`, `prefill` or `decode`), `gpus`, `nodes`, `tp`, `ep`, `pp`, "
            "`dp`, `dp_attention`, `argv`, `env` and `image`. "
            "The columns `argv` and `env` are the last one's."
        ),
    ]
    router: Annotated[str | None, Column("`native` or `dynamo`. Null if there is no router.")]
    router_argv: Annotated[list[str] | None, Column("The router's command, without addresses and ports.")]
    router_env: Annotated[dict[str, str] | None, Column("The variables that the recipe sets for the router.")]
    axes: Annotated[
        dict[str, str] | None, Column("The value of each axis, such as `args.max-num-seqs`, as text.")
    ]
    gpus: Annotated[int | None, Column("How many GPUs the server uses, over all its workers.")]
    nodes: Annotated[int | None, Column("How many nodes the server spans.")]
    spread_workers: Annotated[
        str | None,
        Column("`by_worker` or `by_role` if those were to have nodes of their own. Null if they may share."),
    ]
    speculative: Annotated[bool | None, Column("Whether speculative decoding is on.")]
    fixed_acceptance_length: Annotated[
        float | None, Column("The acceptance length, if it was forced.", "tokens")
    ]
    argv: Annotated[list[str], Column("The engine's own command, without host, port or container.")]
    env: Annotated[dict[str, str], Column("The environment variables that the recipe sets.")]
    files: Annotated[
        dict[str, str] | None, Column("A digest of each file that a flag such as `config` names, by flag.")
    ]
    image: Annotated[str | None, Column("The container image that the engine came from.")]
    requirements: Annotated[list[str] | None, Column("The packages that the engine came from.")]
    source: Annotated[str | None, Column("The checkout or the git URL that the engine came from.")]
    ref: Annotated[
        str | None, Column("The branch, tag, commit or pull request of `source`, as it was given.")
    ]
    engine_commit: Annotated[str | None, Column("The full hash of the commit of `source` that ran.")]
    engine_subject: Annotated[str | None, Column("The first line of that commit's message.")]
    engine_dirty: Annotated[bool | None, Column("Whether the checkout had uncommitted changes.")]


class OutcomeColumns(TypedDict):
    """How a point, an eval or a boot ended."""

    status: Annotated[str, Column("`ok`, or the kind of failure.")]
    error: Annotated[str | None, Column("The cause of the failure.")]
    log: Annotated[str | None, Column("The path of the server's log in the results directory.")]
    simulated: Annotated[bool, Column("True if the stand-in server took the engine's place.")]


class OriginColumns(TypedDict):
    """Where and when it ran."""

    boot_id: Annotated[
        str | None, Column("Identifies one attempt to boot the server, or one run on an endpoint.")
    ]
    endpoint_id: Annotated[
        str | None,
        Column("Identifies one start of an endpoint. It is the `boot_id` if the server shows no such thing."),
    ]
    node: Annotated[str | None, Column("The nodes that ran the server, with commas between them.")]
    packed: Annotated[
        bool | None,
        Column("True if the workers shared nodes in spite of `spread_workers`, as the cluster had too few."),
    ]
    gpu_ids: Annotated[list[str] | None, Column("The server's GPUs on the first of those nodes.")]
    gpu_name: Annotated[str | None, Column("The GPUs' name, as their driver reports it.")]
    driver_version: Annotated[str | None, Column("The version of the GPU driver.")]
    runtime: Annotated[str | None, Column("What ran the engine, such as `docker` or `venv`.")]
    engine_version: Annotated[str | None, Column("The version that the engine reports.")]
    kv_capacity_tokens: Annotated[
        int | None,
        Column(
            "What the engine says that one worker's KV cache holds, over all its data-parallel ranks. "
            "Of several workers, it is the least among those that decode.",
            "tokens",
        ),
    ]
    engine_build: Annotated[
        str | None,
        Column("The installed version or the image's digest, and digests of any checkout or other own code."),
    ]
    engine_kernels: Annotated[
        str | None, Column("With a `ref`, the engine or the wheel whose compiled files the commit ran on.")
    ]
    image_checked_at: Annotated[
        datetime | None, Column("When the registry last gave this image for its tag, as far as the run knew.")
    ]
    sweep_version: Annotated[str | None, Column("The version of inference-sweep.")]
    revisions: Annotated[
        dict[str, str] | None,
        Column("The commit of each checkpoint, draft model and tokenizer from the Hugging Face hub."),
    ]
    gpu_power_limit_w: Annotated[list[float] | None, Column("Each GPU's power limit at boot.", "W")]
    gpu_sm_clock_limit_mhz: Annotated[list[int] | None, Column("Each GPU's SM clock limit at boot.", "MHz")]
    gpu_memory_clock_limit_mhz: Annotated[
        list[int] | None, Column("Each GPU's memory clock limit at boot.", "MHz")
    ]
    server_command: Annotated[
        list[str] | None, Column("The command that starts this server, or its last worker, again.")
    ]
    deployment_commands: Annotated[
        list[list[str]] | None,
        Column("If the server is several processes, the command of each, with its addresses."),
    ]
    deployment_processes: Annotated[
        list[ProcessColumns] | None,
        Column(
            "For each of those commands: the process's `name`, `role`, `node` and `url`, "
            "and the commands to run once it is healthy (`set_up`)."
        ),
    ]
    started_at: Annotated[datetime | None, Column("When the timed window, the eval or the boot began.")]
    finished_at: Annotated[datetime | None, Column("When it ended. A boot ends when its server stops.")]


class ServerRow(RowId, ServerColumns, OutcomeColumns, OriginColumns):
    """A point, an eval or a boot, where it does not matter which."""


@final
class BootRow(ServerRow):
    """A row of `boots.parquet`: one attempt to boot a server."""

    ready_at: Annotated[datetime | None, Column("When the server became ready. Null if it never did.")]
    weights_s: Annotated[float | None, Column("How long it loaded weights, by the engine's log.", "s")]
    compile_s: Annotated[
        float | None, Column("How long it compiled the model. SGLang counts that in `graphs_s`.", "s")
    ]
    graphs_s: Annotated[float | None, Column("How long it captured CUDA graphs.", "s")]
