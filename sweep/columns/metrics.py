"""The columns that hold what was measured at a point."""

from typing import Annotated, TypedDict

from sweep.columns.column import Column

LATENCIES = ("ttft", "tpot", "itl", "e2el")
STATISTICS = {"mean": "mean", "median": "median", "std": "standard deviation"}
STATISTICS |= {f"p{rank}": f"{rank}th percentile" for rank in (90, 95, 99, 99.9)}


class Throughputs(TypedDict):
    request_throughput: Annotated[
        float | None, Column("`completed` / `duration`.", "req/s", "higher", "Throughput, {unit}")
    ]
    request_goodput: Annotated[
        float | None,
        Column(
            "The requests that met every `load.goodput` limit / `duration`.",
            "req/s",
            "higher",
            "Goodput, {unit}",
        ),
    ]
    input_throughput: Annotated[
        float | None, Column("`total_input_tokens` / `duration`.", "tok/s", "higher", "Input {unit}")
    ]
    output_throughput: Annotated[
        float | None, Column("`total_output_tokens` / `duration`.", "tok/s", "higher", "Output {unit}")
    ]
    total_token_throughput: Annotated[
        float | None,
        Column("Input and output tokens together / `duration`.", "tok/s", "higher", "Total {unit}"),
    ]
    input_throughput_per_gpu: Annotated[
        float | None, Column("`input_throughput` / `gpus`.", "tok/s/GPU", "higher", "Input {unit}")
    ]
    output_throughput_per_gpu: Annotated[
        float | None, Column("`output_throughput` / `gpus`.", "tok/s/GPU", "higher", "Output {unit}")
    ]
    total_token_throughput_per_gpu: Annotated[
        float | None, Column("`total_token_throughput` / `gpus`.", "tok/s/GPU", "higher", "Total {unit}")
    ]
    output_throughput_per_user: Annotated[
        float | None, Column("1000 / `median_tpot_ms`.", "tok/s/user", "higher", "{unit}")
    ]
    p90_e2e_throughput_per_user: Annotated[
        float | None,
        Column(
            "1 / p90 of (E2EL in seconds / output tokens), which InferenceX reports for traces.",
            "tok/s/user",
            "higher",
            "p90 end-to-end {unit}",
        ),
    ]


def _latency(statistic: str, latency: str) -> object:
    description = f"The {STATISTICS[statistic]} of {latency.upper()}."
    name = statistic.capitalize() if statistic.isalpha() else statistic
    return Annotated[float | None, Column(description, "ms", "lower", f"{name} {latency.upper()}, {{unit}}")]


# Type checkers cannot see generated names, so read these columns with `sweep.columns.meaning.metric_of`.
Latencies = TypedDict(  # type: ignore[misc]
    "Latencies", {f"{stat}_{name}_ms": _latency(stat, name) for name in LATENCIES for stat in STATISTICS}
)


class Metrics(Throughputs, Latencies):
    """The columns that a verdict or a limit can name."""

    mean_token_pace_ms: Annotated[
        float | None,
        Column(
            "The mean of (E2EL - TTFT) / tokens after the first chunk. Unlike TPOT, it is right when that"
            " chunk holds several tokens. The server must report usage with each chunk.",
            "ms",
            "lower",
            "Token pace, {unit}",
        ),
    ]
    mean_power_w: Annotated[
        float | None,
        Column("The mean power of the server's GPUs together.", "W", "lower", "Mean power, {unit}"),
    ]
    energy_j: Annotated[
        float | None,
        Column(
            "NVML's energy counter, summed over the server's GPUs. Null for a window under 0.5 s.",
            "J",
            "lower",
            "Energy, {unit}",
        ),
    ]
    energy_per_output_token_j: Annotated[
        float | None, Column("`energy_j` / `total_output_tokens`.", "J", "lower", "{unit}/output token")
    ]
    peak_gpu_memory_gb: Annotated[
        float | None,
        Column(
            "The most memory that any one GPU used, sampled ten times a second.",
            "GB",
            "lower",
            "Peak GPU memory, {unit}",
        ),
    ]
    acceptance_length: Annotated[
        float | None,
        Column(
            "1 + accepted tokens / drafts. For SGLang, output tokens / verify calls.",
            "tokens",
            "higher",
            "Acceptance length",
        ),
    ]
    prefix_cache_hit_rate: Annotated[
        float | None,
        Column(
            "`prefix_cache_hit_tokens` / `server_input_tokens`.",
            better="higher",
            title="Prefix cache hit rate",
        ),
    ]


class RequestCounts(TypedDict):
    completed: Annotated[int | None, Column("The requests that succeeded.")]
    failed: Annotated[int | None, Column("The requests that failed.")]
    failures: Annotated[dict[str, int] | None, Column("How many requests failed in each way.")]
    over_context: Annotated[
        int | None, Column("The requests that were longer than the context. They are not failures.")
    ]
    short_outputs: Annotated[int | None, Column("The replies with fewer tokens than were asked for.")]
    reconnects: Annotated[int | None, Column("How often an idle connection had to be opened again.")]
    total_input_tokens: Annotated[int | None, Column("The input of the requests that succeeded.", "tokens")]
    total_output_tokens: Annotated[int | None, Column("The output of the requests that succeeded.", "tokens")]
    token_source: Annotated[
        str | None,
        Column(
            "Who counted the tokens: the `server`, our `tokenizer`, both (`mixed`), or an engine's own "
            "`client`."
        ),
    ]
    thin_percentiles: Annotated[
        list[str] | None,
        Column("The percentile columns that rest on too few samples, such as a p99 of fewer than 100."),
    ]
    duration: Annotated[
        float | None, Column("From the first request's start to the last successful end.", "s")
    ]


class ClientColumns(TypedDict):
    """What the load generator saw of the streams and of itself."""

    tokens_per_chunk: Annotated[float | None, Column("Output tokens / streamed chunks.", "tokens")]
    mean_concurrency: Annotated[
        float | None, Column("The requests' total time in flight / `duration`.", title="Mean concurrency")
    ]
    max_concurrent_requests: Annotated[int | None, Column("The most requests that were in flight at once.")]
    client_processes: Annotated[int | None, Column("How many processes the load generator used.")]
    client_cpu: Annotated[
        float | None, Column("The CPU use of the load generator's busiest process.", "cores")
    ]
    client_lag_p99_ms: Annotated[
        float | None, Column("The p99 of how late the client's event loop ran.", "ms")
    ]
    send_delay_p99_ms: Annotated[
        float | None, Column("The p99 of how late requests left, in an open loop or in sessions.", "ms")
    ]
    client_saturated: Annotated[
        bool | None, Column("True if the load generator's own delays spoiled the figures.")
    ]


class TelemetryColumns(TypedDict):
    """What the kernel, NVML and the engine's `/metrics` reported during the timed window."""

    cpu_wait_fraction: Annotated[
        float | None, Column("The share of the time that the server's most delayed thread waited for a CPU.")
    ]
    throttled_fraction: Annotated[
        float | None, Column("The share of samples in which power or heat held a GPU back.")
    ]
    xid_errors: Annotated[list[int] | None, Column("The Xid error codes that the GPUs reported.")]
    ecc_corrected_errors: Annotated[int | None, Column("The GPU memory errors that were corrected.")]
    ecc_uncorrected_errors: Annotated[int | None, Column("The GPU memory errors that were not corrected.")]
    prefix_cache_hit_tokens: Annotated[
        int | None, Column("The input that the engine found in its prefix cache.", "tokens")
    ]
    gpu_cache_hit_rate: Annotated[
        float | None, Column("The share of the input that was found in GPU memory.", title="GPU hit rate")
    ]
    cpu_cache_hit_rate: Annotated[
        float | None,
        Column("The share of the input that was loaded from offloaded KV.", title="CPU hit rate"),
    ]
    preemptions: Annotated[int | None, Column("How often the engine preempted a request.")]
    queued_for_kv: Annotated[
        bool | None, Column("Whether requests waited for most of the point, and found a KV cache full.")
    ]
    server_input_tokens: Annotated[int | None, Column("The input that the engine counted.", "tokens")]
    server_output_tokens: Annotated[int | None, Column("The output that the engine counted.", "tokens")]
    request_shares: Annotated[
        list[float] | None, Column("For each of `workers`, its share of the requests that its role served.")
    ]
    kv_transfers: Annotated[
        int | None, Column("The KV transfers that the workers counted. vLLM counts one for each `tp` rank.")
    ]
    kv_transfer_failures: Annotated[int | None, Column("The KV transfers that failed.")]
    kv_transfer_gb: Annotated[float | None, Column("The size of the KV that was transferred.", "GB")]
    kv_transfer_gb_per_s: Annotated[
        float | None,
        Column("The speed of one GPU's KV transfer while it lasts, by the engine's own timing.", "GB/s"),
    ]


def _side_share(role: str) -> Column:
    description = f"The larger of the two shares, for the {role} workers' GPUs alone."
    return Column(description, title=f"{role.capitalize()}, of its limit")


class RooflineColumns(TypedDict):
    """How near the point came to its GPUs' published peaks. Null where that cannot be worked out."""

    bandwidth_share: Annotated[
        float | None,
        Column(
            "The estimated share of the GPUs' peak memory bandwidth that was used.", title="Bandwidth used"
        ),
    ]
    arithmetic_share: Annotated[
        float | None,
        Column("The estimated share of the GPUs' peak arithmetic that was used.", title="Arithmetic used"),
    ]
    bound_by: Annotated[str | None, Column("`bandwidth` or `arithmetic`, whichever share is the larger.")]
    share_source: Annotated[
        str | None, Column("What the shares come from: the model's `shape`, or the `engine`'s own estimates.")
    ]
    prefill_limit_share: Annotated[float | None, _side_share("prefill")]
    decode_limit_share: Annotated[float | None, _side_share("decode")]


def _in_window(name: str, title: str, unit: str = "ms") -> Column:
    return Column(f"`{name}` within the window.", unit, "lower" if unit == "ms" else "higher", title)


class SteadyColumns(TypedDict):
    window_start_s: Annotated[float | None, Column("When the window began, from the point's start.", "s")]
    window_s: Annotated[float | None, Column("How long the window lasted.", "s")]
    throughput_error: Annotated[
        float | None,
        Column("Half the width of a steady point's 95% interval, as a fraction of `output_throughput`."),
    ]
    settled: Annotated[
        bool | None, Column("Whether a steady point's throughput became known within `load.tolerance`.")
    ]
    steady_output_throughput: Annotated[
        float | None, _in_window("output_throughput", "Steady output {unit}", "tok/s")
    ]
    steady_median_ttft_ms: Annotated[float | None, _in_window("median_ttft_ms", "Steady median TTFT, {unit}")]
    steady_p99_ttft_ms: Annotated[float | None, _in_window("p99_ttft_ms", "Steady p99 TTFT, {unit}")]
    steady_median_tpot_ms: Annotated[float | None, _in_window("median_tpot_ms", "Steady median TPOT, {unit}")]
    steady_p99_tpot_ms: Annotated[float | None, _in_window("p99_tpot_ms", "Steady p99 TPOT, {unit}")]
    after_burst_ms: Annotated[
        dict[str, float] | None,
        Column(
            "A counted closed loop's latency metrics without its opening burst, by name. Limits are judged "
            "on these. Null if there was no burst.",
            "ms",
        ),
    ]
    after_burst_thin: Annotated[list[str] | None, Column("The percentiles among them with too few samples.")]
    overloaded: Annotated[
        bool | None,
        Column("Whether the server fell ever further behind a `request_rate` or a trace's own pace."),
    ]
    offered_request_rate: Annotated[
        float | None, Column("The mean rate of a trace that was sent at its own pace.", "req/s")
    ]


def _per_user(statistic: str, name: str) -> Column:
    description = f"1 / {statistic} of (E2EL in seconds / output tokens)."
    return Column(description, "tok/s/user", "higher", f"{name} end-to-end {{unit}}")


def _p75(latency: str) -> Column:
    return Column(f"The 75th percentile of {latency}.", "ms", "lower", f"p75 {latency}, {{unit}}")


class SessionColumns(TypedDict):
    sessions_played: Annotated[int | None, Column("How many sessions sent a timed request.")]
    ideal_cache_hit_rate: Annotated[
        float | None,
        Column(
            "What an unlimited prefix cache would have reached on the requests that succeeded.",
            title="Ideal hit rate",
        ),
    ]
    mean_e2e_throughput_per_user: Annotated[float | None, _per_user("mean", "Mean")]
    median_e2e_throughput_per_user: Annotated[float | None, _per_user("median", "Median")]
    p75_e2e_throughput_per_user: Annotated[float | None, _per_user("p75", "p75")]
    p95_e2e_throughput_per_user: Annotated[float | None, _per_user("p95", "p95")]
    p75_ttft_ms: Annotated[float | None, _p75("TTFT")]
    p75_tpot_ms: Annotated[float | None, _p75("TPOT")]
    p75_e2el_ms: Annotated[float | None, _p75("E2EL")]


class CallColumns(TypedDict):
    session: Annotated[str | None, Column("The id of the recorded session that the request belongs to.")]
    play: Annotated[int | None, Column("Counts the sessions that the point started, from 0.")]
    subagent: Annotated[str | None, Column("The sub-agent that sent it. Null for the main agent.")]
    turn: Annotated[int | None, Column("Its place among that agent's calls, counted from 0.")]
    ideal_cached_tokens: Annotated[
        int | None, Column("The input that an unlimited prefix cache would have held.", "tokens")
    ]
