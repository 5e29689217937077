"""The tables of a results directory. docs/results.md says what each column means."""

import pyarrow as pa

from sweep.metrics import METRIC_NAMES

FORMAT_VERSION = 1

_TEXT, _COUNT, _NUMBER, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_WORDS = pa.list_(_TEXT)
_TIME = pa.timestamp("us", tz="UTC")


def _columns(kind: pa.DataType, names: str) -> list[tuple[str, pa.DataType]]:
    return [(name, kind) for name in names.split()]


_SERVER = [
    *_columns(_TEXT, "server_id recipe_id experiment arm"),
    ("arms", _WORDS),
    ("repeat", _COUNT),
    *_columns(_TEXT, "model precision hardware engine"),
    *_columns(_COUNT, "tp ep"),
    ("dp_attention", _FLAG),
    *_columns(_COUNT, "gpus nodes"),
    ("speculative", _FLAG),
    ("fixed_acceptance_length", _NUMBER),
    ("argv", _WORDS),
    ("env", pa.map_(_TEXT, _TEXT)),
    ("image", _TEXT),
    ("requirements", _WORDS),
    ("source", _TEXT),
]
_OUTCOME = [*_columns(_TEXT, "status error log"), ("simulated", _FLAG)]
_ORIGIN = [
    *_columns(_TEXT, "boot_id node"),
    ("gpu_ids", _WORDS),
    *_columns(_TEXT, "gpu_name driver_version runtime engine_version engine_build sweep_version"),
    ("revisions", pa.map_(_TEXT, _TEXT)),
    ("gpu_power_limit_w", pa.list_(_NUMBER)),
    *_columns(pa.list_(_COUNT), "gpu_sm_clock_limit_mhz gpu_memory_clock_limit_mhz"),
    ("server_command", _WORDS),
    *_columns(_TIME, "started_at finished_at"),
]

METRICS = [
    *_columns(_COUNT, "completed failed"),
    ("failures", pa.map_(_TEXT, _COUNT)),
    *_columns(_COUNT, "over_context short_outputs reconnects total_input_tokens total_output_tokens"),
    ("token_source", _TEXT),
    ("duration", _NUMBER),
    *[(name, _NUMBER) for name in METRIC_NAMES],
    *_columns(_NUMBER, "tokens_per_chunk mean_concurrency"),
    *_columns(_COUNT, "max_concurrent_requests client_processes"),
    *_columns(_NUMBER, "client_cpu client_lag_p99_ms send_delay_p99_ms"),
    ("client_saturated", _FLAG),
    ("throttled_fraction", _NUMBER),
    ("xid_errors", pa.list_(_COUNT)),
    *_columns(_COUNT, "ecc_corrected_errors ecc_uncorrected_errors"),
    *_columns(_COUNT, "prefix_cache_hit_tokens preemptions server_input_tokens server_output_tokens"),
]

POINTS = pa.schema(
    [
        *_columns(_TEXT, "row_id point_id cell_id series_id recipe_family_id grid_row"),
        *_SERVER,
        ("workload", _TEXT),
        *_columns(_COUNT, "isl osl concurrency"),
        ("request_rate", _NUMBER),
        *_columns(_COUNT, "num_requests warmup_requests"),
        ("chat_template", _FLAG),
        *_columns(_TEXT, "loadgen load"),
        ("search", _FLAG),
        ("evals", _WORDS),
        *_OUTCOME,
        ("warnings", _WORDS),
        ("checks_passed", _FLAG),
        ("cache_reset", _TEXT),
        *METRICS,
        *_ORIGIN,
        ("node_shared", _FLAG),
        ("load_command", _WORDS),
    ]
)

REQUESTS = pa.schema(
    [
        ("point_id", _TEXT),
        ("index", _COUNT),
        *_columns(_TEXT, "status error finish_reason"),
        *_columns(_NUMBER, "start_s send_delay_ms ttft_ms e2el_ms"),
        ("itl_ms", pa.list_(pa.float32())),
        *_columns(_COUNT, "intended_input_tokens input_tokens max_tokens output_tokens first_chunk_tokens"),
        ("token_source", _TEXT),
        ("reconnects", _COUNT),
        ("simulated", _FLAG),
    ]
)

EVALS = pa.schema(
    [
        *_columns(_TEXT, "row_id check_id cell_id vouches_for"),
        *_SERVER,
        *_columns(_TEXT, "eval kind protocol"),
        ("concurrency", _COUNT),
        *_OUTCOME,
        *_columns(_NUMBER, "score score_low score_high flexible_score serial_score p_value floor"),
        *_columns(_COUNT, "questions correct truncated unparsed failed"),
        *_ORIGIN,
        ("eval_command", _WORDS),
    ]
)

ANSWERS = pa.schema(
    [
        ("check_id", _TEXT),
        ("question", _COUNT),
        ("phase", _TEXT),  # "batch", or "serial" where questions are also asked one at a time
        *_columns(_TEXT, "text expected reply parsed finish_reason error"),
        *_columns(_FLAG, "correct simulated"),
    ]
)

BOOTS = pa.schema([("row_id", _TEXT), *_SERVER, *_OUTCOME, *_ORIGIN, ("ready_at", _TIME)])
