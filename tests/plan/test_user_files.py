import pytest

from tests.plan.commands import first, rows

MODEL = "checkpoint: org/Café-7B\nprecision: fp8\nweights_gb: 8\n"
GPU_TYPE = "generation: ada\ngpus_per_node: 2\nmemory_gb: 48\n"
EXPERIMENT = """\
model: cafe.7b
hardware: l40s
recipe:
  mine:
    args: {max-num-seqs: $(2 * concurrency), ratio: 1.10, mode: off, at: 12:30, name: crème}
    env: {LEVEL: 010}
grid:
  small: {tp: 2, concurrency: [1, 4]}
"""


@pytest.fixture
def mine(conf):
    return lambda experiment, **more: conf(
        **{"model__cafe.7b": MODEL, "hardware__l40s": GPU_TYPE, "exp__mine": experiment} | more
    )


def test_a_model_a_gpu_type_and_an_experiment_need_no_python(mine):
    one, four = rows("+exp=mine", config_dir=mine(EXPERIMENT))
    assert (one["model"], one["hardware"], one["gpus"]) == ("org/Café-7B", "l40s", 2)
    assert (one["flags"]["max-num-seqs"], four["flags"]["max-num-seqs"]) == ("2", "8")
    assert [one["flags"][name] for name in ("ratio", "mode", "at", "name")] == [
        "1.10",
        "off",
        "12:30",
        "crème",
    ]
    assert one["env"]["LEVEL"] == "010"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + EXPERIMENT,
        EXPERIMENT.replace("\n", "\r\n"),
        EXPERIMENT.rstrip(),
        "\ufeff# @package _global_\r\n" + EXPERIMENT,
        "defaults:\n- override /model: cafe.7b\n- override /hardware: l40s\n" + EXPERIMENT.split("\n", 2)[2],
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(mine, saved):
    assert rows("+exp=mine", config_dir=mine(saved)) == rows("+exp=mine", config_dir=mine(EXPERIMENT))


def test_precedence_runs_from_the_engine_to_the_command_line(mine):
    def recipe(*flags, value):
        return f"recipe:\n  r: {{args: {{{', '.join(f'{flag}: {value}' for flag in flags)}}}}}\n"

    folder = mine(
        "model: cafe.7b\nhardware: l40s\n"
        + recipe(*"cdef", value="experiment")
        + "grid:\n  g: {concurrency: 1, args: {d: row, e: row, f: row}}\n"
        + "arms:\n  baseline: {args: {e: arm, f: arm}}\n",
        **{
            "model__cafe.7b": MODEL + recipe(*"bcdef", value="model"),
            "hardware__l40s": GPU_TYPE + recipe(*"abcdef", value="gpu_type"),
        },
    )
    flags = first("+exp=mine", "+server.args.f=typed", config_dir=folder)["flags"]
    assert [flags[name] for name in "abcdef"] == ["gpu_type", "model", "experiment", "row", "arm", "typed"]


def test_a_graph_size_can_follow_concurrency_and_draft_tokens(conf):
    folder = conf(
        exp__old="defaults: [minimax_m3_mtp]\nrecipe:\n  vllm:\n    args:\n"
        "      max-cudagraph-capture-size: $(next_pow2(concurrency * (1 + draft_tokens)))\n"
    )
    planned = rows("+exp=old", "concurrency=[3,64]", "+only.grid_row=tp8", config_dir=folder)
    assert {(row["concurrency"], row["flags"]["max-cudagraph-capture-size"]) for row in planned} == {
        (3, "16"),
        (64, "256"),
    }


def test_a_model_builds_on_a_bundled_one(conf):
    folder = conf(model__tuned="defaults: [minimax_m3_mxfp8]\ncheckpoint: me/tuned\n")
    planned = rows("+exp=minimax_m3_mtp", "model=tuned", config_dir=folder)
    assert {(row["model"], row["flags"]["block-size"]) for row in planned} == {("me/tuned", "128")}


def test_rows_that_differ_only_in_flags_stay_apart(mine):
    grid = "grid:\n  a: {concurrency: 1}\n  b: {concurrency: 1, args: {x: 1}}\n"
    a, b = rows("+exp=mine", config_dir=mine("model: cafe.7b\nhardware: l40s\n" + grid))
    assert a["cell_id"] != b["cell_id"]
