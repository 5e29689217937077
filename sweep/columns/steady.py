"""The columns that describe a point's steady window, which leaves out its ramp and its drain."""

from typing import Annotated, TypedDict

from sweep.columns.column import Column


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
