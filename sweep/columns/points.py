"""The rows of `points.parquet`, `requests/` and `samples/`."""

from typing import Annotated, NewType, TypedDict, final

from sweep.columns.column import Column
from sweep.columns.metrics import (
    CallColumns,
    ClientColumns,
    Metrics,
    RequestCounts,
    RooflineColumns,
    SessionColumns,
    SteadyColumns,
    TelemetryColumns,
)
from sweep.columns.server import OriginColumns, OutcomeColumns, RowId, ServerColumns

Float32 = NewType("Float32", float)


class _PointIds(RowId):
    point_id: Annotated[str, Column("Identifies what was measured: the server, the repeat and the load.")]
    cell_id: Annotated[str, Column("Identifies the place in the grid. All arms and repeats share it.")]
    series_id: Annotated[str, Column("Like `cell_id`, but shared by all the loads of one curve.")]
    recipe_family_id: Annotated[
        str | None, Column("Like `recipe_id`, but without the flags that are computed from `concurrency`.")
    ]
    grid_row: Annotated[str | None, Column("The name of the row of the experiment's grid.")]


class _LoadColumns(TypedDict):
    workload: Annotated[str, Column("The workload's name.")]
    isl: Annotated[int | None, Column("The input length. Null if a file decides it.", "tokens")]
    osl: Annotated[int | None, Column("The output length. Null if a file decides it.", "tokens")]
    concurrency: Annotated[
        int | None, Column("The most requests allowed in flight, or sessions under way.", title="Concurrency")
    ]
    request_rate: Annotated[
        float | None, Column("The arrival rate of an open loop.", "req/s", title="Request rate, {unit}")
    ]
    num_requests: Annotated[
        int | None,
        Column(
            "How many timed requests were planned, or were sent if no count ended the point. "
            "Null if such a point was not measured to its end."
        ),
    ]
    warmup_requests: Annotated[int | None, Column("How many warm-up requests were planned.")]
    measure: Annotated[
        str | None,
        Column(
            "`steady` if the metrics cover only the steady window, and `count` if they cover all requests."
        ),
    ]
    chat_template: Annotated[bool | None, Column("Whether prompts go through the chat template.")]
    loadgen: Annotated[str | None, Column("The load generator: `builtin`, `vllm` or `sglang`.")]
    load: Annotated[str | None, Column("The load's settings, as JSON.")]
    prompt_salt: Annotated[
        str | None,
        Column("What made the prompts new to the server, if anything. `load.prompt_salt` sends them again."),
    ]
    search: Annotated[bool | None, Column("Whether the point is a step of a search.")]
    profiled: Annotated[
        bool | None,
        Column("Whether a profiler ran, which slows the server. Its trace is in `profiles/ROW_ID/`."),
    ]
    evals: Annotated[list[str] | None, Column("The evals that follow this point.")]


class _PointOutcome(OutcomeColumns):
    valid: Annotated[
        bool,
        Column(
            "Whether the row counts: the point succeeded, its figures are the server's own, and its "
            "throughput is known as well as was asked."
        ),
    ]
    invalid_reason: Annotated[str | None, Column("Why the row does not count.")]
    warnings: Annotated[list[str] | None, Column("Reasons to be wary of a point that succeeded.")]
    checks_passed: Annotated[
        bool | None,
        Column("False if this server failed an eval. Null if none had a pass mark, or one could not run."),
    ]
    cache_reset: Annotated[
        str | None,
        Column(
            "How the prefix cache's reset after the warm-up went: `ok`, `ok after N tries`, `partial` if it "
            "left offloaded KV, `refused`, `unsupported` or `failed`. Null if the cache is off, and for an "
            "endpoint."
        ),
    ]


class Measurements(
    RequestCounts, Metrics, SteadyColumns, SessionColumns, ClientColumns, TelemetryColumns, RooflineColumns
):
    """Everything that is measured at a point."""


@final
class PointRow(_PointIds, ServerColumns, _LoadColumns, _PointOutcome, Measurements, OriginColumns):
    """One load on one server. `meaning.metric_of` reads a metric whose name is in a variable."""

    node_shared: Annotated[
        bool | None, Column("Whether another server of this sweep was on the node meanwhile.")
    ]
    load_command: Annotated[list[str] | None, Column("The command that sends this load again.")]


class _RequestColumns(TypedDict):
    point_id: Annotated[str, Column("The point that sent the request.")]
    index: Annotated[int, Column("The request's place in its point, counted from 0.")]
    status: Annotated[str, Column("`ok`, or how the request failed.")]
    error: Annotated[str | None, Column("Why the request failed.")]
    finish_reason: Annotated[str | None, Column("The server's reason for ending the reply.")]
    start_s: Annotated[float | None, Column("When the request was due, from the start of the point.", "s")]
    send_delay_ms: Annotated[float | None, Column("How much later than that it was sent.", "ms")]
    ttft_ms: Annotated[float | None, Column("The request's TTFT.", "ms")]
    e2el_ms: Annotated[float | None, Column("The request's E2EL.", "ms")]
    itl_ms: Annotated[list[Float32] | None, Column("Each gap between two chunks with tokens.", "ms")]
    intended_input_tokens: Annotated[int | None, Column("The input length that was intended.", "tokens")]
    input_tokens: Annotated[int | None, Column("The input length that was counted.", "tokens")]
    cached_tokens: Annotated[
        int | None, Column("The input that was found in the prefix cache, if the reply says.", "tokens")
    ]
    max_tokens: Annotated[int | None, Column("The output length that was asked for.", "tokens")]
    output_tokens: Annotated[int | None, Column("The output length that was counted.", "tokens")]
    first_chunk_tokens: Annotated[int | None, Column("The output in the first chunk.", "tokens")]
    token_source: Annotated[str | None, Column("Who counted this request's tokens.")]
    reconnects: Annotated[int | None, Column("How often its connection had to be opened again.")]
    simulated: Annotated[bool, Column("True if the stand-in server answered it.")]


class RequestRow(_RequestColumns, CallColumns):
    """One timed request of a point."""


class SampleRow(TypedDict):
    """What one worker was doing at one moment of a point."""

    point_id: Annotated[str, Column("The point during which the sample was taken.")]
    worker: Annotated[str, Column("The worker's name, such as `decode1`. It is empty for a lone server.")]
    time_s: Annotated[float, Column("When it was taken, from the start of the point.", "s")]
    running: Annotated[int | None, Column("The requests in the worker's batch.")]
    waiting: Annotated[int | None, Column("The requests in its queue.")]
    kv_use: Annotated[float | None, Column("The share of its KV cache in use, on its fullest rank.")]
    preemptions: Annotated[int | None, Column("Its preemptions since the start of the point.")]
    power_w: Annotated[float | None, Column("The power of its GPUs, if they are on the measuring node.", "W")]
