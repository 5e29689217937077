"""`explain` on synthetic traces, whose causes are known because the tests put them there."""

import gzip
import json
import shutil

import pyarrow as pa
import pytest

from sweep.cli.main import main
from sweep.cli.run import closing_lines
from sweep.columns.schema import REQUESTS
from sweep.profiles import trace as reader
from sweep.profiles.classes import classify, rules_with
from sweep.profiles.steps import Batch, Phase, batch_of, marked_steps
from sweep.profiles.trace import Annotation
from sweep.store.files import write_table
from sweep.store.results import Results
from tests.benchmarks.explain_causes import checks, trim
from tests.profiles.synthetic import (
    ALL_REDUCE,
    EXPERTS,
    FLASH,
    GEMM,
    LAYER,
    NORM,
    ORIGIN,
    SAMPLE,
    TRITON_ATTENTION,
    Step,
    event,
    events,
    trace,
    write,
)
from tests.report.runs import line_with, point, save, schedule

PARTS = {"moe": 2.9, "gemm": 2.0, "attention": 1.0, "other": 0.1, "sampling": 0.1, "gaps": 0.041}
STEP_MS = sum(PARTS.values())
PREFILL = Step(requests=0, prompt_tokens=1024, scale=5)
OTHER_ATTENTION = {NORM: 10, GEMM: 200, TRITON_ATTENTION: 160, EXPERTS: 290}
ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@pytest.fixture
def explain(capsys):
    def run(*words, status=0):
        assert main(["explain", *map(str, words)]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return run


def phases(answer):
    return {phase["phase"]: phase for phase in answer["explanations"][0]["phases"]}


def parts(phase):
    return {part["kind"]: part["ms"] for part in phase["parts"] if part["ms"] > 1e-6}


def profiled(folder, arm="baseline", gap_ms=6.0, window=(1, 1), row=None, **settings):
    load = json.dumps({"profile": window})
    row = point(arm=arm, **{"profiled": True, "load": load, "tokens_per_chunk": 1.0} | (row or {}))
    trace(folder / "profiles" / row["row_id"], **settings)
    request = {"start_s": 0.0, "ttft_ms": 50.0, "itl_ms": [gap_ms] * int(950 / gap_ms) + [50.0] * 500}
    write_table(folder / "requests" / f"{row['row_id']}.parquet", pa.Table.from_pylist([request], REQUESTS))
    return row


@ENGINES
@pytest.mark.parametrize(("overlap", "idle"), [(True, {}), (False, {"idle": 0.55, "gaps": 0.04})])
def test_a_step_is_divided_into_the_parts_that_it_was_given(engine, overlap, idle, tmp_path, explain):
    decode = phases(explain(trace(tmp_path, engine=engine, overlap=overlap), "--json"))["decode"]
    assert parts(decode) == pytest.approx(PARTS | idle)
    assert decode["step_ms"] == pytest.approx(sum((PARTS | idle).values()))
    assert (decode["steps"], decode["requests"], decode["unclassed_share"]) == (10, 8, 0)


@ENGINES
def test_prefill_is_kept_apart_though_the_cpu_is_a_step_ahead(engine, tmp_path, explain):
    steps = [Step(), Step(), PREFILL] * 4 + [Step()]
    found = phases(explain(trace(tmp_path, steps, engine=engine), "--json"))
    assert parts(found["decode"]) == pytest.approx(PARTS, abs=0.003)
    assert parts(found["prefill"])["moe"] == pytest.approx(5 * PARTS["moe"])
    assert (found["prefill"]["steps"], found["prefill"]["prompt_tokens"]) == (4, 1024)


@ENGINES
def test_waiting_for_a_request_is_no_part_of_any_step(engine, tmp_path, explain):
    request = [Step(0, 1024, scale=5, wait_us=200_000), Step(1), Step(1)]
    answer = explain(trace(tmp_path, request * 3, engine=engine), "--json")
    assert phases(answer)["decode"]["step_ms"] == pytest.approx(STEP_MS)
    assert parts(phases(answer)["prefill"])["idle"] < 0.6
    assert any("may have had no request" in note for note in answer["explanations"][0]["notes"])


@pytest.mark.parametrize(
    ("beside", "changed"),
    [
        ((ALL_REDUCE, 200), {}),
        ((ALL_REDUCE, 340), {"communication": 0.5}),
        ((GEMM, 100), {"moe": 2.4, "gemm": 2.5}),
    ],
)
def test_streams_that_overlap_are_counted_once(beside, changed, tmp_path, explain):
    decode = phases(explain(trace(tmp_path, beside={EXPERTS: beside}), "--json"))["decode"]
    assert parts(decode) == pytest.approx(PARTS | changed)


@pytest.mark.parametrize(("engine", "name"), [("vllm", "dp0_pp0_tp1_dcp0_ep0_rank1"), ("sglang", "TP-1")])
def test_the_slowest_rank_is_the_one_that_the_others_wait_for(engine, name, tmp_path, explain):
    for rank, extra in enumerate((0, 50, 10)):
        trace(
            tmp_path, rank=rank, engine=engine, layer=LAYER | {EXPERTS: 290 + extra, ALL_REDUCE: 70 - extra}
        )
    write(tmp_path / "host_12.async_llm.1779464442746711104.pt.trace.json.gz", [])
    text = explain(tmp_path)
    assert f"those of {name}, the slowest of 3 ranks" in text and "async_llm" not in text
    assert parts(phases(explain(tmp_path, "--json"))["decode"])["communication"] == pytest.approx(0.2)


@ENGINES
@pytest.mark.parametrize(
    ("settings", "kind", "change_ms"),
    [
        ({"layer": OTHER_ATTENTION}, "attention", 0.6),
        ({"layer": LAYER | {EXPERTS: 200, GEMM: 210}}, "moe", -0.9),
        ({"launch_us": 300}, "idle", 12.505 - 6.1),
        ({"scheduler_us": 10_000}, "idle", 10.055 - STEP_MS + 0.001),
    ],
    ids=["another backend", "faster experts", "no graphs", "a sleep"],
)
def test_the_true_cause_comes_first(engine, settings, kind, change_ms, tmp_path, explain):
    before, after = trace(tmp_path / "a", engine=engine), trace(tmp_path / "b", engine=engine, **settings)
    answer = explain(before, after, "--json")
    assert answer["causes"][0] == {"kind": kind, "change_ms": pytest.approx(change_ms, abs=0.02)}
    total = sum(cause["change_ms"] for cause in answer["causes"])
    assert total == pytest.approx(phases(answer)["decode"]["change_ms"])


@ENGINES
@pytest.mark.parametrize(
    ("settings", "place", "launches"),
    [({"launch_us": 300}, "in the model's code", 41), ({"scheduler_us": 10_000}, "outside the model's", 2)],
    ids=["no graphs", "a sleep"],
)
def test_a_lack_of_graphs_is_told_from_a_slow_scheduler(engine, settings, place, launches, tmp_path, explain):
    before, after = trace(tmp_path / "a", engine=engine), trace(tmp_path / "b", engine=engine, **settings)
    for answer in (explain(after), explain(before, after), explain(after, before)):
        assert f"That waiting is mostly {place}" in answer
    assert f"A step has {launches} launches with {after} and 2 with {before}," in explain(before, after)
    decode = phases(explain(after, "--json"))["decode"]
    assert decode["launches"] == launches
    assert round(decode["idle_in_model_ms"] / parts(decode)["idle"]) == ("launch_us" in settings)
    assert "That waiting" not in explain(before)


def test_a_launch_before_a_prefills_annotation_counts_for_the_prefill(tmp_path, explain):
    found = phases(explain(trace(tmp_path, [Step(), Step(), PREFILL] * 4, engine="sglang"), "--json"))
    assert (found["decode"]["launches"], found["prefill"]["launches"]) == (2, 3)


def test_kernels_with_other_names_are_matched_by_their_job(tmp_path, explain):
    folders = trace(tmp_path / "a"), trace(tmp_path / "b", layer=OTHER_ATTENTION)
    first = phases(explain(*folders, "--json"))["decode"]["kernels"][0]
    assert (first["before"], first["after"]) == ([FLASH], [TRITON_ATTENTION])
    assert "flash::FlashAttnFwdSm90" in (text := explain(*folders)) and f"→ {TRITON_ATTENTION}" in text


def test_only_like_steps_are_compared(tmp_path, explain):
    small, large = Step(8), Step(64, scale=2)
    before, after = (
        trace(tmp_path / "a", [small] * 9 + [large] * 3),
        trace(tmp_path / "b", [small] * 3 + [large] * 9),
    )
    assert phases(explain(before, after, "--json"))["decode"]["change_ms"] == pytest.approx(0, abs=1e-6)
    assert "no clear difference" in explain(before, after)
    text = explain(trace(tmp_path / "c"), trace(tmp_path / "d", [large] * 9), status=1)
    assert "no steps of a like size" in text and "A decode step of 64 requests takes 12.14 ms" in text


@pytest.mark.parametrize(
    ("count", "after", "is_clear"),
    [
        (8, Step(0, 1024, scale=5.5), False),
        (8, Step(0, 1024, scale=7), True),
        (8, Step(0, 900, scale=5.5), True),
        (1, Step(0, 900, scale=5.5), False),
        (1, Step(0, 900, scale=7), True),
    ],
    ids=["a little larger", "larger and slower", "slower", "one slower step", "one far slower step"],
)
def test_a_change_is_clear_if_neither_size_nor_chance_explains_it(count, after, is_clear, tmp_path, explain):
    sides = {"a": Step(0, 900, scale=5), "b": after}
    folders = [trace(tmp_path / name, [Step(), step] * count + [Step()]) for name, step in sides.items()]
    for pair in (folders, folders[::-1]):
        assert phases(explain(*pair, "--json"))["prefill"]["is_clear"] == is_clear
    assert ("beside one of 900 prompt tokens" in explain(*folders)) == (after.prompt_tokens != 900)


@pytest.mark.parametrize(
    ("layer", "answer"),
    [
        ({FLASH: 118}, "which is no clear difference. A step of 64 requests with"),
        ({FLASH: 140}, "of that is in attention"),
        ({EXPERTS: 400}, "of that is in the expert kernels"),
    ],
)
def test_a_few_more_requests_excuse_only_a_little_more_attention(layer, answer, tmp_path, explain):
    before = trace(tmp_path / "a", [Step(54)] * 50)
    assert answer in explain(before, trace(tmp_path / "b", [Step(64)] * 50, layer=LAYER | layer))


def test_each_phase_that_clearly_changed_has_its_tables(tmp_path, explain):
    steps, slower = ([Step()] * 9 + [PREFILL]) * 9, LAYER | {EXPERTS: 470, GEMM: 230, NORM: 11}
    text = explain(trace(tmp_path / "a", steps), trace(tmp_path / "b", steps, layer=slower))
    assert all(f"The kernels of a {phase} step that changed most" in text for phase in ("decode", "prefill"))
    assert text.count(GEMM) == 2 and NORM not in text


def test_the_answer_is_about_the_phase_that_lost_the_most_time(tmp_path, explain):
    slower = Step(0, 1024, scale=7)
    folders = [trace(tmp_path / str(each.scale), [Step(), each] * 4 + [Step()]) for each in (PREFILL, slower)]
    assert explain(*folders).startswith("A prefill step takes 12.00 ms longer")


@pytest.mark.parametrize(("stalls", "is_left_out"), [(1, True), (4, False)])
def test_a_lone_stall_is_left_out_and_a_habit_is_not(stalls, is_left_out, tmp_path, explain):
    steps = [Step()] * 20 + [Step(wait_us=100_000), Step(), Step()] * stalls
    answer = explain(trace(tmp_path, steps), "--json")
    assert ("idle" not in parts(phases(answer)["decode"])) == is_left_out
    assert ("1 stalled step" in " ".join(answer["explanations"][0]["notes"])) == is_left_out


def test_a_user_can_class_a_kernel(tmp_path, explain):
    folder, rules = trace(tmp_path / "a", layer=LAYER | {"acme_k7": 190}), tmp_path / "kernels.yaml"
    assert "23.8% of kernel time has no class, above all acme_k7" in explain(folder)
    rules.write_text("- {kind: vision, names: ['^acme_', nvjet]}")
    decode = phases(explain(folder, "--kernels", rules, "--json"))["decode"]
    assert (parts(decode)["vision"], decode["unclassed_share"]) == (pytest.approx(3.9), 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("moe: [a]", "should be a list of rules"),
        ("- {kind: moe, names: a}", "rule 1: names should be a list, not text"),
        ("- {kind: moe, names: ['(']}", "is not a regular expression"),
        ("- {kind: idle, names: [a]}", "no kernel runs"),
        ("- {kind", "Cannot read"),
    ],
)
def test_a_wrong_rule_is_refused(text, message, tmp_path, explain):
    (rules := tmp_path / "kernels.yaml").write_text(text)
    assert message in explain(tmp_path, "--kernels", rules, status=2)


@pytest.mark.parametrize("suffix", [".json", ".json.gz"])
def test_a_trace_that_is_cut_off_is_named_and_the_other_ranks_are_explained(suffix, tmp_path, explain):
    path = write(tmp_path / f"rank1.pt.trace{suffix}", events())
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert f"The trace {path.name} is cut off" in explain(tmp_path, status=1)
    assert (
        f"The trace {path.name} is cut off" in (text := explain(trace(tmp_path))) and "takes 6.14 ms" in text
    )


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("kernel", "has 12 steps but no GPU events"),
        ("user_annotation", "marks no steps"),
        ("cuda_runtime", "no step whose kernels were recorded"),
    ],
)
def test_a_trace_that_lacks_something_says_what(dropped, message, tmp_path, explain):
    path = write(tmp_path / "a.json", (each for each in events() if each.get("cat") != dropped))
    assert message in explain(path, status=1)
    assert message in explain(trace(tmp_path / "b"), path, status=1)


def test_work_from_before_the_profiler_began_is_not_taken_for_waiting(tmp_path, explain):
    late = [e | {"ts": e["ts"] + 50_000} if e.get("cat") == "kernel" else e for e in events([Step()])]
    text = explain(write(tmp_path / "a.json", late))
    assert "takes 6.14 ms" in text and "decode steps rest on only 1 of them" in text


def test_a_kernel_that_starts_long_after_its_launch_did_not_wait_for_the_cpu(tmp_path, explain):
    found = list(events([Step()], layers=1, launch_us=1000))
    [sampling] = [each for each in found if each["name"] == SAMPLE]
    sampling["ts"] += 5000
    decode = phases(explain(write(tmp_path / "a.json", found), "--json"))["decode"]
    assert (parts(decode)["idle"], parts(decode)["gaps"]) == pytest.approx((2.69, 5.001))


def test_blocks_of_any_size_give_the_same_events(tmp_path, monkeypatch):
    path = write(tmp_path / "a.json", events([Step()] * 2, layers=1))
    expected = [each["name"] for each in json.loads(path.read_text())["traceEvents"]]
    for size in (7, 100, 333, 10**6):
        monkeypatch.setattr(reader, "BLOCK_BYTES", size)
        assert [event.text for event in reader.events_in(path)] == expected


def test_names_that_are_not_utf8_do_no_harm(tmp_path, explain):
    [path] = trace(tmp_path).iterdir()
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(b"<lambda>", b"\xff\xfe")))
    assert "takes 6.14 ms" in explain(path)


@pytest.mark.parametrize(
    ("annotation", "batch"),
    [
        ("execute_context_0(0)_generation_8(32)", Batch(Phase.DECODE, 8)),
        ("execute_context_3(2047)_generation_1(1)", Batch(Phase.MIXED, 1, 2047)),
        ("execute_context_0(0)_generation_0(0)", Batch(None)),
        (
            "execute_9_context_1(sq9sk9sqsq81sqsk81)_generation_0(sq0sk0sqsq0sqsk0)",
            Batch(Phase.PREFILL, 0, 9),
        ),
        ("step[EXTEND bs=15 toks=15360]", Batch(Phase.PREFILL, 0, 15360)),
        ("step[VERIFY bs=4 forward_id=7]", Batch(Phase.DECODE, 4)),
        ("step[TARGET_VERIFY bs=4]", Batch(Phase.DECODE, 4)),
        ("step[IDLE bs=0]", Batch(None)),
        ("step[DRAFT bs=4]", None),
        ("scheduler.run_batch", None),
    ],
)
def test_the_engines_annotations_are_read(annotation, batch):
    assert batch_of(annotation) == batch


def test_a_step_that_is_marked_twice_counts_once():
    spans = [Annotation(0, 9, "execute_context_0(0)_generation_4(4)"), Annotation(1, 8, "step[DECODE bs=4]")]
    assert marked_steps(spans) == [(spans[1], Batch(Phase.DECODE, 4))]


def test_a_draft_models_steps_are_part_of_the_targets():
    spans = [(0, 9, "draft"), (1, 2, "step[DECODE bs=4]"), (10, 19, "step[TARGET_VERIFY bs=4]")]
    spans += [(21, 29, "draft_extend"), (22, 23, "step[DECODE bs=4]")]
    assert marked_steps([Annotation(*span) for span in spans]) == [
        (Annotation(0, 29, "step[TARGET_VERIFY bs=4]"), Batch(Phase.DECODE, 4))
    ]


def test_sglangs_drafts_count_for_the_step_that_verifies_them(tmp_path, explain):
    decode = [("draft", FLASH, 1000), ("step[VERIFY bs=8]", GEMM, 4000), ("draft_extend", FLASH, 500)]
    prefill = [("step[EXTEND bs=1 toks=512]", GEMM, 9000), ("draft_extend", FLASH, 700)]
    found, now = [], 0
    for number, (span, kernel, us) in enumerate((decode + prefill) * 4):
        found += [
            event("user_annotation", span, now, 20),
            event("cuda_runtime", "cudaGraphLaunch", now, 10, correlation=number),
            event("kernel", kernel, now, us, correlation=number),
        ]
        now += us
    steps = phases(explain(write(tmp_path / "TP-0.trace.json", found), "--json"))
    assert parts(steps["decode"]) == pytest.approx({"gemm": 4, "attention": 1.5})
    assert parts(steps["prefill"]) == pytest.approx({"gemm": 9, "attention": 0.7})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (FLASH, "attention"),
        ("void flashinfer::BatchPrefillWithPagedKVCacheKernel<KernelTraits>()", "attention"),
        ("_fwd_grouped_kernel_stage1", "attention"),
        ("fmhaSm100aKernel_QkvE4m3OBfloat16H64PagedKvCausalP16VarSeqQ128Kv128PersistentContext", "attention"),
        ("void deep_gemm::sm90_fp8_paged_mqa_logits<1u>()", "attention"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<128u, (deep_gemm::GemmType)0>()", "gemm"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<128u, (deep_gemm::GemmType)2>()", "moe"),
        ("void marlin::Marlin<__half>()", "gemm"),
        ("void marlin_moe_wna16::Marlin<__half>()", "moe"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT32x32x256", "gemm"),
        ("_fwd_kernel_ep_scatter_1", "moe"),
        ("void vllm::moe::topkGating<8, 128>()", "moe"),
        ("void flashinfer::sampling::TopPRenormProbKernel<1024u>()", "sampling"),
        ("void flashinfer::norm::FusedAddRMSNormKernel<8u>()", "other"),
        ("triton_poi_fused_constant_pad_nd_moe_forward_0", "other"),
        ("void deep_ep::internode_ll::dispatch<true>()", "communication"),
        ("moefinalize_allreduce_fusion_kernel_oneshot_lamport", "communication"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>()", "communication"),
        ("Memcpy DtoH (Device -> Pinned)", "copy"),
    ],
)
def test_a_name_with_the_words_of_several_classes_gets_the_right_one(name, kind):
    assert classify(name, rules_with()).kind == kind


def test_the_arms_of_a_run_are_compared_in_the_terminal_and_in_its_reports(tmp_path, explain):
    slower = {"layer": LAYER | {EXPERTS: 470, GEMM: 230}}
    save(tmp_path, [profiled(tmp_path), profiled(tmp_path, "marlin", gap_ms=7.0, **slower)])
    sentence = (
        "A decode step takes 2.10 ms longer with marlin than with baseline, "
        "and 1.80 ms of that is in the expert kernels."
    )
    text = explain(tmp_path)
    assert text.startswith(sentence) and "█" * 20 in text
    assert "\nbaseline: The median profiled decode step is 2.4% longer than the 6.00 ms" in text
    assert "\nmarlin: The median profiled decode step is 17.7% longer than the 7.00 ms" in text
    assert "⚠" not in text and text.count("has no class") == text.count("Both: 0.0% of kernel time") == 1
    assert main(["report", str(tmp_path)]) == 0
    for name in ("report.md", "report.html"):
        assert sentence in (report := (tmp_path / name).read_text()) and "█" * 20 in report
    closing = "\n".join(closing_lines(Results.open(tmp_path)))
    assert "2 points profiled." in closing and "Nothing has" not in closing and "Verdict" not in closing


def test_an_answer_that_the_profiler_inflated_gives_the_unprofiled_times_too(tmp_path, explain):
    graphs, eager = tmp_path / "graphs", tmp_path / "eager"
    save(graphs, [profiled(graphs)])
    save(eager, [profiled(eager, gap_ms=8.0, launch_us=300)])
    assert f"step of 8.00 ms with {eager} and 6.00 with {graphs}." in explain(graphs, eager)
    assert f"step of 6.00 ms with {graphs} and 8.00 with {eager}." in explain(eager, graphs)
    for folders in ([eager], [graphs, eager], [eager, graphs]):
        assert explain(*folders, "--json")["answer"].startswith("Under the profiler, a decode step")
    assert explain(eager, "--json")["answer"].endswith("the client saw a median step of 8.00 ms.")
    assert "⚠ The median profiled decode step is 56.3% longer than the 8.00 ms" in explain(eager)


def test_a_servers_own_stalls_are_not_blamed_on_the_profiler(tmp_path, explain):
    steps = ([Step()] * 9 + [Step(wait_us=22_000)]) * 10
    save(tmp_path, [profiled(tmp_path, steps=steps[:9]), profiled(tmp_path, "stalling", steps=steps)])
    assert "is the GPU waiting for the CPU" in (text := explain(tmp_path))
    assert "⚠" not in text and "The profiler slows" not in text


def test_a_chunk_of_several_steps_is_not_taken_for_one(tmp_path, explain):
    row = {"tokens_per_chunk": 19.7, "acceptance_length": 2.0}
    save(tmp_path, [profiled(tmp_path, gap_ms=60.0, row=row)])
    assert "than the 6.00 ms" in explain(tmp_path)


def test_a_pipelines_step_is_not_set_beside_the_gap_between_tokens(tmp_path, explain):
    save(tmp_path, [profiled(tmp_path, gap_ms=12.0, row={"pp": 2})])
    assert "the client saw" not in explain(tmp_path)


def test_a_profile_that_was_disturbed_says_so(tmp_path, explain):
    save(tmp_path, [profiled(tmp_path, row={"valid": False, "invalid_reason": "It waited for a CPU."})])
    assert "⚠ The profiled point is not valid. It waited for a CPU." in explain(tmp_path)


@pytest.mark.parametrize("elsewhere", [{}, {"node": "another"}, {"gpu_ids": ["7"]}, {"gpu_name": "Another"}])
def test_an_arm_that_resumed_on_other_gpus_says_so(elsewhere, tmp_path, explain):
    save(tmp_path, [profiled(tmp_path), profiled(tmp_path, "marlin", row=elsewhere)])
    assert ("⚠ The two did not run on the same node and GPUs" in explain(tmp_path)) == bool(elsewhere)


def test_an_arm_whose_profile_failed_is_named_and_the_other_is_explained(tmp_path, explain):
    broken = point(arm="marlin", profiled=True, status="profile_failed", error="The load ended.")
    save(tmp_path, [profiled(tmp_path), broken])
    text = explain(tmp_path, status=1)
    assert "marlin: Its profile failed: The load ended." in text and "takes 6.14 ms" in text


def test_two_runs_are_compared_at_the_load_that_they_share(tmp_path, explain):
    a, b, c = (tmp_path / name for name in "abc")
    save(a, [profiled(a), profiled(a, row={"concurrency": 64}, layers=20)])
    save(b, [profiled(b, window=(2, 1), layer=OTHER_ATTENTION)])
    save(c, [profiled(c, row={"isl": 8192})])
    answer = explain(a, b, "--json")
    assert answer["causes"][0] == {"kind": "attention", "change_ms": pytest.approx(0.6)}
    assert "The loads differ" not in json.dumps(answer)
    assert "no profiled load in common" in explain(a, c, status=2)
    assert len(explain(a, "--json")["explanations"]) == 2


def test_a_profile_that_is_as_far_from_each_arm_gets_its_namesake_or_else_the_baseline(tmp_path, explain):
    a, b = tmp_path / "a", tmp_path / "b"
    save(a, [profiled(a, arm, row={"env": {"ARM": arm}}) for arm in ("baseline", "marlin", "newest")])
    save(b, [profiled(b, arm) for arm in ("baseline", "marlin", "sleep")])
    text = explain(a, b)
    for rival, partner in {"baseline": "baseline", "marlin": "marlin", "sleep": "baseline"}.items():
        assert f"{b} ({rival}) against {a} ({partner})" in text


def test_status_and_a_history_count_the_profiles(tmp_path, capsys):
    run = tmp_path / "run"
    rows = [profiled(run), point(arm="marlin", profiled=True, status="profile_failed", error="It ended.")]
    save(run, rows, boots=schedule(rows))
    main(["status", str(run), "--json"])
    status = json.loads(capsys.readouterr().out)
    assert status["points"] == {"done": 2, "total": 2}
    assert [failure["status"] for failure in status["failures"]] == ["profile_failed"]
    save(earlier := tmp_path / "earlier", points := [point()], boots=schedule(points))
    main(["report", str(earlier), str(run), "--out", str(tmp_path / "both")])
    report = (tmp_path / "both/report.md").read_text()
    assert "1 point profiled." in report and "| 0 | 1 |" in line_with(report, "| run | 2026")
    assert '"name":"profile"' in (tmp_path / "both/report.html").read_text()


def test_a_folder_with_nothing_to_explain_says_why(tmp_path, explain):
    assert "not a results directory" in explain(tmp_path / "absent", status=2)
    save(tmp_path, [point()])
    assert "profile.seconds=1" in explain(tmp_path, status=2)
    save(tmp_path, [point(profiled=True, status="profile_failed", error="The load ended.")])
    assert "failed: The load ended." in explain(tmp_path, status=2)
    save(tmp_path, [row := profiled(tmp_path)])
    shutil.rmtree(folder := tmp_path / "profiles" / row["row_id"])
    assert "has no trace" in explain(tmp_path, status=1)
    folder.mkdir()
    (folder / "trace.nsys-rep").touch()
    assert "profile.tool=torch" in explain(tmp_path, status=1)


@pytest.mark.parametrize(
    ("settings", "arm", "passes"),
    [
        ({"layer": OTHER_ATTENTION}, "attention", True),
        ({"layer": OTHER_ATTENTION}, "sleep", False),
        ({"launch_us": 300}, "no_graphs", True),
        ({"launch_us": 300}, "sleep", False),
        ({"scheduler_us": 10_000}, "sleep", True),
        ({"scheduler_us": 10_000}, "no_graphs", False),
    ],
)
def test_the_gpu_benchmark_checks_a_cause_and_trims_its_traces(settings, arm, passes, tmp_path):
    steps = ([Step()] * 20 + [PREFILL] * 3) * 3 + [Step()] * 20
    before, after = trace(tmp_path / "a", steps), trace(tmp_path / "b", steps, **settings)
    trimmed = [trim(folder, tmp_path / "trimmed" / folder.name) for folder in (before, after)]
    assert all(checks(before, after, arm).values()) == all(checks(*trimmed, arm).values()) == passes
    assert next(trimmed[0].iterdir()).stat().st_size < next(before.iterdir()).stat().st_size / 2


def test_the_gpu_benchmark_fails_if_the_two_timelines_disagree(tmp_path):
    def stretched(each):
        return each | {"ts": ORIGIN + 1.1 * (each["ts"] - ORIGIN)} if each.get("cat") == "kernel" else each

    after = write(tmp_path / "b.json", map(stretched, events(layer=OTHER_ATTENTION)))
    failures = [text for text, ok in checks(trace(tmp_path / "a"), after, "attention").items() if not ok]
    assert "The arm's parts add up to 7.42 of 6.74 ms." in failures
