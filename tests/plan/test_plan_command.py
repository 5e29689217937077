import json
import shlex
import subprocess
import sys

import pytest
import yaml

from sweep.plan.plan import make_plan

MTP = "+exp=minimax_m3_mtp"
PROMISED = """point_id server_id arm repeat model precision hardware engine tp ep dp_attention gpus isl osl
concurrency num_requests evals argv env"""


def test_json_has_a_line_for_each_point(cli):
    status, out, _ = cli("plan", MTP, "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, len(lines), len({line["server_id"] for line in lines})) == (0, 122, 24)
    assert lines[0].keys() >= set(PROMISED.split())


def test_printed_commands_split_back_into_the_planned_words(cli):
    awkward = "+server.args.note=it's a $(test); really"
    line = json.loads(cli("plan", "--json", MTP, awkward)[1].splitlines()[0])
    out = cli("plan", MTP, awkward)[1]
    commands = [text for text in out.splitlines() if text and not text.startswith("#")]
    assert (
        shlex.split(commands[0]) == [f"{name}={value}" for name, value in line["env"].items()] + line["argv"]
    )
    assert len(commands) == 24
    assert "122 points and 18 evals on 24 servers (24 boots)" in out


def test_explain_names_where_each_flag_came_from(cli):
    out = cli("plan", "+exp=minimax_m3", "hardware=b300", "--explain", "+server.args.block-size=64")[1]
    lines = {line.split()[0]: line for line in out.splitlines() if line.startswith("  ")}
    assert lines["--block-size"].endswith("server, over model.minimax_m3_mxfp8.recipe.vllm")
    assert "recipe.b300, as $(" in lines["--max-cudagraph-capture-size"]
    assert lines["--no-enable-prefix-caching"].endswith("recipe.vllm")


def test_diff_shows_the_reach_of_a_change(cli, conf, tmp_path):
    saved = tmp_path / "before.jsonl"
    saved.write_text("\ufeff" + cli("plan", MTP, "--json")[1], newline="\r\n")
    assert cli("plan", MTP, "--diff", saved)[1].strip() == "0 added, 0 removed, 0 changed, 122 unchanged"
    folder = conf(
        exp__edited="defaults: [minimax_m3_mtp]\n"
        "recipe:\n  edit: {when: {hardware: b300, tp: 4, ep: 1}, "
        "args: {block-size: 64, x: 1, stream-interval: null}}\n"
        "grid:\n  tp4_ep4_dpa_8k: {concurrency: [128, 192, 256]}\n"
    )
    out = cli("plan", "+exp=edited", "--config-dir", folder, "eval=[]", "--diff", saved)[1]
    assert out.startswith("4 added, 2 removed, ")
    assert "Changed: 13 points\n  ~ --block-size 128 -> 64\n  - --stream-interval 20\n  + --x 1\n" in out
    assert "b200 · TP4+EP4+DPA · tp4_ep4_dpa_8k  8192/1024 c=192" in out


def test_diff_refuses_another_kind_of_file(cli, tmp_path):
    (tmp_path / "notes").write_text("\nhello\n")
    status, _, err = cli("plan", MTP, "--diff", tmp_path / "notes")
    assert status == 2 and "line 2" in err


def test_cfg_job_prints_the_config_without_secrets_and_help_lists_the_options(cli):
    config = yaml.safe_load(cli(MTP, "--cfg", "job", "+server.env.HF_TOKEN=hf_abcdefg")[1])
    assert list(config["hardware"]) == ["b200", "b300"]
    assert config["server"]["env"] == {"HF_TOKEN": "<hidden>"}
    status, out, _ = cli("--help")
    assert status == 0 and "minimax_m3_mtp" in out and "gb300" in out


def test_planning_loads_neither_ray_nor_arrow():
    code = f"import sys; from sweep.cli.main import main; main(['plan', '{MTP}']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "hydra" in loaded.split()
    assert {"ray", "pyarrow", "httpx"}.isdisjoint(loaded.split())


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("eval.gsm8k_inferencex.floor=0.5", "eval.gsm8k_inferencex.floor=0.6", "floor 0.5 -> 0.6"),
        ("limits.p99_ttft_ms=1", "limits.p99_ttft_ms=2", "~ search limits"),
    ],
)
def test_diff_shows_the_settings_of_evals_and_searches(cli, tmp_path, before, after, change):
    search = ["search=true", "concurrency=1..64"] if before.startswith("limits") else []
    (tmp_path / "saved").write_text(cli("plan", MTP, *search, before, "--json")[1])
    assert change in cli("plan", MTP, *search, after, "--diff", tmp_path / "saved")[1]


@pytest.mark.parametrize(
    "override",
    [
        "+server.args.api-key[]=s3cr3t-a,s3cr3t-b",
        "+runtime.options=-e MY_KEY=s3cr3t-a",
        "server.command=env HF_TOKEN=s3cr3t-a vllm serve --api-key s3cr3t-b",
        "+server.env.OTEL_HEADERS=authorization=Bearer s3cr3t-a",
        "+server.args.header=Authorization: Bearer s3cr3t-a",
    ],
)
def test_a_secret_within_a_value_is_hidden(cli, override):
    shown = [cli("plan", MTP, override, *view)[1] for view in ([], ["--json"], ["--cfg", "job"])]
    assert "<hidden>" in shown[-1]
    assert "s3cr3t" not in "".join([*shown, *make_plan([MTP, override]).command])
