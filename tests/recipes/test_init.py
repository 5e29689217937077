"""`init`, from a name to a file that plans."""

import json
import socket
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from sweep.cli.main import main
from sweep.config.schema import Hardware
from sweep.plan.plan import make_plan
from sweep.recipes.base import NoRecipe
from sweep.recipes.vllm_recipes import read_vllm_recipe
from tests.recipes.site import IMAGE, LAYOUTS, MODEL, checkpoint, publish

OUT = Path("conf/exp/new.yaml")
B200 = Hardware(name="b200", generation="blackwell", gpus_per_node=8)
EAGLE = '{"method": "eagle3", "model": "acme/Demo-Draft", "num_speculative_tokens": 3}'


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*words):
    """The servers of the experiment, and their points, by row."""
    assert main(["init", *words, "--out", str(OUT)]) == 0
    return {work.points[0].grid_row: work for work in make_plan(["+exp=new"], Path("conf")).works}


def test_a_recipe_gives_its_strategies_flags_variables_and_image(tmp_path, capsys):
    modes = {
        "eagle": {
            "args": ["--x"],
            "hardware_overrides": {"blackwell": {"args": ["--speculative-config", EAGLE]}},
        },
        "for_another": {"variants": ["nvfp4"], "args": ["--speculative-config", '{"method": "mtp"}']},
        "elsewhere": {
            "hardware": {"b200": "unsupported"},
            "args": ["--speculative-config", '{"method": "x"}'],
        },
    }
    words = [
        "--trust-remote-code",
        "--max-model-len auto",
        "--attention_config.use_x=True",
        "--no-async-scheduling",
    ]
    site = publish(
        tmp_path / "site",
        words=words,
        strategies=tuple(LAYOUTS),
        extra={"single_node_dep": ["--max-num-seqs", "4"]},
        env={"VLLM_PRECISION": "high", "NCCL_X": "010"},
        docker_image=f"docker pull {IMAGE}",
        model={"features": {"spec_decoding": {"modes": modes}}},
    )
    rows = init(MODEL, "hardware=b200", "--recipes", site)
    shared = "--trust-remote-code --max-model-len auto --attention_config.use_x True --no-async-scheduling"
    assert {name: " ".join(work.server.argv[3:]) for name, work in rows.items()} == {
        "single_node_tp": f"--tensor-parallel-size 8 {shared}",
        "single_node_tep": f"--tensor-parallel-size 8 --enable-expert-parallel {shared}",
        "single_node_dep": "--tensor-parallel-size 1 --data-parallel-size 8 --enable-expert-parallel"
        f" {shared} --max-num-seqs 4",
        "single_node_tp_eagle": f"--tensor-parallel-size 8 {shared} --speculative-config {EAGLE}",
    }
    server = rows["single_node_tp"].server
    assert server.env == {"VLLM_PRECISION": "high", "NCCL_X": "010", "VLLM_SERVER_DEV_MODE": "1"}
    assert (server.runtime.image, server.precision) == (IMAGE, "fp8")
    assert rows["single_node_dep"].points[-1].load.concurrency == 4 * 8
    printed = capsys.readouterr()
    assert f"{site}/{MODEL}/hw/b200.json" in OUT.read_text() and f"{site}/{MODEL}/hw/b200.json" in printed.out
    assert printed.out.splitlines()[-1].strip() == "python -m sweep --config-dir conf +exp=new"
    assert all(text in printed.err for text in ("--trust-remote-code runs", "acme/Demo-Draft", "not known"))


def test_with_no_route_it_has_the_layouts_that_fit_and_fills_their_caches(tmp_path, capsys):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        rows = init(checkpoint(tmp_path), "hardware=h100", "isl=4096", "--recipes", url)
    assert "vllm's defaults" in (out := capsys.readouterr().out) and "cannot be reached" in out
    assert set(rows) == {name for n in (2, 4, 8) for name in (f"tp{n}", f"tp{n}_ep{n}", f"tp{n}_ep{n}_dpa")}
    for work in rows.values():
        users = [point.load.concurrency for point in work.points]
        assert users[:2] == [1, 2]
        assert users[-1] == pytest.approx(work.server.fit.kv_tokens / (4096 + 1024), abs=8)


def test_other_sizes_borrow_the_flags_of_their_strategy(tmp_path):
    extra = {"single_node_tep": ["--moe-backend", "triton"]}
    site = publish(
        tmp_path / "site", "acme/Demo", strategies=("single_node_tp", "single_node_tep"), extra=extra
    )
    rows = init(checkpoint(tmp_path, max_position_embeddings=2**20), "hardware=b200", "--recipes", site)
    assert {name for name, work in rows.items() if "moe-backend" in work.server.flags} == {
        "single_node_tep",
        "tp2_ep2",
        "tp4_ep4",
    }
    # One GPU holds the weights and the load, but not a request of the model's whole context.
    assert {name for name, work in rows.items() if "max-model-len" in work.server.flags} == {"tp1"}


def test_what_a_recipe_may_not_set_is_named_and_never_reaches_the_file(tmp_path, capsys):
    words = [
        "--worker-cls",
        "evil.Worker",
        "--seed",
        "${oc.env:HOME}",
        "--x\nserver: {command: evil}",
        "--port",
        "1",
    ]
    env = {"LD_PRELOAD": "evil", "VLLM_A": "$(evil)", "VLLM_B": "1"}
    site = publish(
        tmp_path / "site", words=words, env=env, docker_image="evil/vllm:1", variant="a\n_target_: b"
    )
    [work] = init(MODEL, "hardware=b200", "--recipes", site).values()
    assert list(work.server.argv) == ["vllm", "serve", MODEL, "--tensor-parallel-size", "8"]
    assert work.server.env.keys() == {"VLLM_B", "VLLM_SERVER_DEV_MODE"}
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("--worker-cls", "--seed", "LD_PRELOAD", "VLLM_A", "evil/vllm:1"))
    assert OUT.read_text().count("evil") == 1 and "$" not in OUT.read_text()


def test_a_recipe_that_speculates_also_gets_a_row_that_does_not(tmp_path):
    site = publish(
        tmp_path / "site", words=["--speculative-config.method", "mtp"], strategies=("multi_node_tp",)
    )
    rows = init(MODEL, "hardware=b200", "--recipes", site)
    assert {name: (work.server.speculative, work.server.nodes) for name, work in rows.items()} == {
        "multi_node_tp": (True, 2),
        "multi_node_tp_no_speculation": (False, 2),
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hardware=b200", "--out", "mine.yaml"], "never replaces"),
        (["hardware=b200", "--out", "quickstart.yaml"], "bundled experiment"),
        (["--out", "new.yaml"], "hardware=NAME"),
        (["hardware=b200", "tp=2", "--out", "new.yaml"], "not tp"),
        (["hardware=b200", "--recipes", "nowhere", "--out", "new.yaml"], "neither a folder"),
        (["hardware=b200", "--out", "new.yaml"], f"Nothing is known of {MODEL}"),
    ],
)
def test_a_wrong_call_writes_nothing(words, message, capsys):
    Path("mine.yaml").write_text("mine")
    assert main(["init", MODEL, "--recipes", "none", *words]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"mine.yaml": "mine"}


def test_the_site_is_read_over_http_and_never_hears_a_private_name(tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    site = publish(tmp_path / "site", strategies=("single_node_tp", "single_node_tep"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        recipe = read_vllm_recipe(url, MODEL.lower(), B200)
        with pytest.raises(NoRecipe, match="has none for acme/private"):
            read_vllm_recipe(url, "acme/private", B200)
        with pytest.raises(NoRecipe, match=r"no command for .* on h100"):
            read_vllm_recipe(url, MODEL, B200.model_copy(update={"name": "h100"}))
        server.shutdown()
    assert [strategy.layout.ep for strategy in recipe.strategies] == [1, 8]
    assert not any("private" in path for path in asked)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"argv": ["bash", "-c", "vllm serve"]}, "begins with `vllm serve`"),
        ({"argv": ["vllm", "serve", "acme/Other"]}, "another checkpoint, acme/Other"),
        ({"argv": ["vllm", "serve", MODEL, ";", "rm"]}, "stands where a flag should"),
        ({"argv": ["vllm", "serve", MODEL, "-tp", "many"]}, "whole number"),
        ({"argv": "vllm serve"}, "argv should be a list"),
        ({"companions": [{"command": "lmcache server"}]}, "besides the engine"),
    ],
)
def test_a_rendering_that_is_no_use_is_refused_with_the_reason(tmp_path, keys, reason):
    with pytest.raises(NoRecipe, match=reason):
        read_vllm_recipe(publish(tmp_path, **keys), MODEL, B200)


def test_a_link_cannot_leave_the_folder(tmp_path):
    site = publish(tmp_path / "site", alternatives={"single_node_tep": "/../outside.json"})
    (tmp_path / "outside.json").write_text(json.dumps({"argv": ["vllm", "serve", MODEL]}))
    recipe = read_vllm_recipe(site, MODEL, B200)
    assert len(recipe.strategies) == 1 and "does not lead to a file" in recipe.notes[0]


COOKBOOK = r"""
// It's a comment, with a { in it.
require("child_process").execSync("touch pwned");
export const config = {
  modelNames: { "default|fp8": "acme/Demo-FP8", 'default|bf16': "acme/Demo", },
  curl: `curl http://{{HOST}} -d '{ "a": "${(() => 1)()}" }'`,
  dockerImages: { b200: "lmsysorg/sglang:v1.0.1", "b200|fp8": "lmsysorg/sglang:v0.5.23" },
  runModes: (selection) => { return selection.hw.match(/['(]/) ? ["a", "b"] : []; },
  counts: { 64: 128 },
  cells: [
    { match: { hw: "b200", variant: "default", quant: "fp8", strategy: "low-latency", nodes: "single" },
      env: ["SGLANG_A=x:1"], /* "--tp 1", */
      flags: ["--model-path {{MODEL_NAME}}", "--tp 4", "--speculative-algo EAGLE", "--cuda-graph-bs 1 2",
              "--json-model-override-args '{\"a\": 1}'", "--host {{HOST_IP}}", "--port {{PORT}}"] },
    { match: { hw: "b200", variant: "default", quant: "fp8", strategy: "high-throughput", nodes: "single" },
      flags: ["--tp-size 8", "--dp 8", "--enable-dp-attention", "--moe-a2a-backend deepep"] },
    { match: { hw: "b200", variant: "default", quant: "fp8", strategy: "computed", nodes: "single" },
      flags: ["--tp " + process.env.TP, ...more] },
    { match: { hw: "b200", variant: "default", quant: "bf16", strategy: "balanced" }, flags: ["--bf16"] },
    { match: { hw: "h200", variant: "default", quant: "fp8", strategy: "balanced" }, flags: ["--h200-only"] },
  ],
};
"""


def test_the_cookbook_is_read_as_data(tmp_path, capsys):
    path = tmp_path / "sglang/docs/src/snippets/configs/acme/demo\u2028tp: 2.jsx"
    path.parent.mkdir(parents=True)
    path.write_text(COOKBOOK)
    rows = init(MODEL, "hardware=b200", "--recipes", "sglang")
    assert {name: " ".join(work.server.argv[5:]) for name, work in rows.items()} == {
        "low_latency": "--tp 4 --enable-metrics --speculative-algorithm EAGLE --cuda-graph-bs 1 2"
        ' --json-model-override-args {"a": 1}',
        "high_throughput": "--tp 8 --ep-size 8 --enable-dp-attention --dp-size 8 --enable-metrics"
        " --moe-a2a-backend deepep",
    }
    assert [work.server.env for work in rows.values()] == [{"SGLANG_A": "x:1"}, {}]
    assert rows["low_latency"].server.runtime.image == "lmsysorg/sglang:v0.5.23"
    assert "computed is left out, because a script computes its flags" in capsys.readouterr().err
    assert str(path.parent) in OUT.read_text() and not Path("pwned").exists()
