"""InferenceX's published results, to be shown beside ours. They are never part of a frontier or a verdict."""

import codecs
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from sweep.analysis.names import aggregated_layout, joined, split_layout
from sweep.analysis.rows import grouped, method_of, played_sessions
from sweep.columns import PointRow
from sweep.core.errors import UsageError
from sweep.core.words import counted
from sweep.inferencex.export import model_prefix
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table
from sweep.report.formatting import rounded

MAX_FILE_BYTES = 2**26
MAX_RESULTS = 50_000  # in one file
_NOTE = "InferenceX measured these. Output per GPU counts all of a server's GPUs, prefill as well as decode."

_Name = Annotated[str, Meta(max_length=300)]
_Count = Annotated[int, Meta(ge=0, le=10**9)]
_Rate = Annotated[float, Meta(ge=0, le=1e12)]


class _Interactivity(Struct):
    p90: _Rate | None = None


class _Latency(Struct):
    e2e_norm_intvty: _Interactivity = field(default_factory=_Interactivity)


class _PerGpu(Struct):
    total_tput_tps: _Rate | None = None


class _Throughput(Struct):
    per_gpu: _PerGpu = field(default_factory=_PerGpu)


class _RequestMetrics(Struct):
    latency: _Latency = field(default_factory=_Latency)
    throughput: _Throughput = field(default_factory=_Throughput)


class Published(Struct, eq=False):
    """The fields of one of InferenceX's results that a report uses."""

    hw: _Name
    model: _Name
    framework: _Name
    conc: _Count
    isl: _Count | None = None
    osl: _Count | None = None
    output_tput_per_gpu: _Rate | None = None
    median_intvty: _Rate | None = None
    request_metrics: _RequestMetrics | None = None  # what a replay of sessions has in place of those four
    precision: _Name | None = None
    spec_decoding: _Name | None = None
    kv_offloading: _Name | None = None
    image: _Name | None = None
    recipe_fingerprint: _Name | None = None
    tp: _Count | None = None
    ep: _Count | None = None
    pp: _Count | None = None
    dp_attention: bool | None = None
    prefill_num_workers: _Count | None = None
    prefill_tp: _Count | None = None
    prefill_ep: _Count | None = None
    prefill_pp: _Count | None = None
    prefill_dp_attention: bool | None = None
    decode_num_workers: _Count | None = None
    decode_tp: _Count | None = None
    decode_ep: _Count | None = None
    decode_pp: _Count | None = None
    decode_dp_attention: bool | None = None
    num_prefill_gpu: _Count | None = None
    num_decode_gpu: _Count | None = None

    def __post_init__(self) -> None:
        if self.request_metrics == _RequestMetrics():
            self.request_metrics = None
        _ = self.per_gpu, self.per_user

    @property
    def per_user(self) -> float:
        replay = self.request_metrics
        return _required(replay.latency.e2e_norm_intvty.p90 if replay else self.median_intvty)

    @property
    def gpu_type(self) -> str:
        """`hw` may also name the cluster, as in `b200-dgxc`."""
        return self.hw.lower().removeprefix("cluster:").partition("-")[0]

    @property
    def per_gpu(self) -> float:
        """InferenceX divides a disaggregated server's output by its decode GPUs alone. We count them all."""
        if self.request_metrics:
            return _required(self.request_metrics.throughput.per_gpu.total_tput_tps)
        prefill, decode = self.num_prefill_gpu or 0, self.num_decode_gpu
        return _required(self.output_tput_per_gpu) * (decode / (prefill + decode) if decode else 1)

    @property
    def layout(self) -> str | None:
        def sizes(role: str) -> dict[str, object]:
            return {name: getattr(self, role + name) for name in ("tp", "ep", "pp", "dp_attention")}

        prefills, decodes = self.prefill_num_workers, self.decode_num_workers
        if prefills and self.prefill_tp and decodes and self.decode_tp:
            return split_layout(prefills, sizes("prefill_"), decodes, sizes("decode_"))
        if self.num_prefill_gpu and self.num_decode_gpu:
            return f"{self.num_prefill_gpu} prefill and {self.num_decode_gpu} decode GPUs"
        if prefills and self.prefill_tp:  # aggregated workers count as prefill workers
            return aggregated_layout(prefills, sizes("prefill_"))
        return aggregated_layout(1, sizes("")) if self.tp else None

    def goes_with(self, row: PointRow) -> bool:
        """Whether it has the point's model family and lengths. InferenceX measures fixed counts, closed."""
        if self.request_metrics or played_sessions(row):
            same_load = bool(self.request_metrics) and played_sessions(row)
        else:
            same_load = (self.isl, self.osl) == (row["isl"], row["osl"]) and not method_of(row)
        return same_load and model_prefix(self.model) == model_prefix(row["model"])


def _required(figure: float | None) -> float:
    if figure is None:
        raise ValueError("a result lacks its throughput or its interactivity")
    return figure


def read_published(path: Path) -> list[Published]:
    """A file holds one result, or an array of them."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_FILE_BYTES:
        raise UsageError(f"{path} holds more than {MAX_FILE_BYTES >> 20} MiB, which is the limit.")
    try:
        found: Published | list[Published] = msgspec.json.decode(
            text.removeprefix(codecs.BOM_UTF8), type=Published | list[Published], strict=False
        )
    except RecursionError:
        raise UsageError(f"{path} is not InferenceX's result JSON: it is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not InferenceX's result JSON: {error}.") from None
    results = found if isinstance(found, list) else [found]
    if len(results) > MAX_RESULTS:
        raise UsageError(f"{path} holds more than {MAX_RESULTS:,} results, which is the limit.")
    return results


def beside(published: Sequence[Published], points: Sequence[PointRow]) -> list[Published]:
    """The results that go with any of these points."""
    kinds = {
        (row["model"], row["isl"], row["osl"], method_of(row), played_sessions(row)): row for row in points
    }.values()
    return [one for one in published if any(map(one.goes_with, kinds))]


def published_names(published: Sequence[Published]) -> dict[Published, str]:
    """Results that would share a name and a chart are told apart by their checkpoint, image or recipe."""
    names = {one: _plain_name(one) for one in published}
    details: list[Callable[[Published], str | None]] = [
        lambda one: one.model,
        lambda one: one.image,
        lambda one: one.recipe_fingerprint and f"recipe {one.recipe_fingerprint[:8]}",
    ]
    for detail in details:
        by_chart = grouped(published, lambda one: (names[one], model_prefix(one.model), one.isl, one.osl))
        for alike in by_chart.values():
            if len(set(map(detail, alike))) > 1:
                names.update({one: joined(names[one], detail(one)) for one in alike})
    return names


def _plain_name(one: Published) -> str:
    speculation = None if one.spec_decoding == "none" else one.spec_decoding
    offload = None if one.kv_offloading in (None, "none") else f"KV offload to {one.kv_offloading}"
    return joined(f"InferenceX: {one.hw}", one.framework, one.precision, one.layout, speculation, offload)


def overlay_line(published: Sequence[Published], shown: Sequence[Published]) -> str:
    line = f"Shown for comparison: {counted(len(shown), 'result')} that InferenceX measured, not we."
    if left_out := len(published) - len(shown):
        return Alert(f"{line} Left out, as no counted point has their model and lengths: {left_out:,}.")
    return line


def overlay_section(shown: Sequence[Published]) -> ReportSection:
    names = published_names(shown)

    def record(one: Published) -> Record:
        per_gpu, per_user = Numeric(rounded(one.per_gpu)), Numeric(rounded(one.per_user))
        server = {"Server": names[one], "Model": one.model}
        if one.request_metrics:
            figures = {"Total tok/s/GPU": per_gpu, "p90 end-to-end tok/s/user": per_user}
            return {**server, "Sessions": Numeric(one.conc), **figures}
        load = {"Lengths": f"{one.isl}/{one.osl}", "Load": f"c={one.conc}"}
        return {**server, **load, "Output tok/s/GPU": per_gpu, "Tok/s/user": per_user}

    kinds = sorted(grouped(shown, lambda one: bool(one.request_metrics)).items())
    tables = [Table.of("", list(map(record, alike))) for _, alike in kinds]
    return ReportSection("InferenceX's results", [_NOTE], tables)
