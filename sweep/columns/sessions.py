"""The columns that only replayed sessions have."""

from typing import Annotated, TypedDict

from sweep.columns.column import Column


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
