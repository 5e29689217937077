"""`export --format vllm-recipe`."""

import pytest
import yaml

from sweep.cli.main import main
from tests.recipes.site import publish
from tests.report.runs import point, save

MODEL = "acme/Demo-1-MXFP8"
PUBLISHED = {
    "recipe": "acme/Demo-1",
    "variant": "mxfp8",
    "checkpoint": MODEL,
    "hardware": "b200",
    "strategies": {
        "single_node_tp": {"flags": "--tensor-parallel-size 8 --a_b.c 1", "env": {"A": "1"}},
        "single_node_tep": {"flags": "--tensor-parallel-size 8 --enable-expert-parallel"},
    },
}


def server(words, throughput, arm, wrapper=(), **columns):
    argv = ["vllm", "serve", MODEL, "--tensor-parallel-size", *words.split()]
    layout, argv = (int(argv[4]), 1, False), [*wrapper, *argv]
    return point(hardware="b200", layout=layout, arm=arm, argv=argv, output_throughput=throughput, **columns)


@pytest.fixture
def export(tmp_path, capsys):
    def run(words, *options, published=PUBLISHED, status=0, throughput=1200, weights=None, **columns):
        start = server("8 --a_b.c 1", 1000, "baseline", simulated=columns.get("simulated", False))
        save(tmp_path, [start, server(words, throughput, "tuned", **columns)])
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"published": published, "weights": weights}))
        assert main(["export", str(tmp_path), "--format", "vllm-recipe", *options]) == status
        return "".join(capsys.readouterr())

    return run


def test_one_of_several_variants_gets_a_feature_that_reaches_no_other(export):
    text = export("8 --a-b.c 2 --max-num-seqs 64", env={"A": "1", "VLLM_SERVER_DEV_MODE": "1"})
    [(section, features)] = yaml.safe_load(text).items()
    [feature] = features.values()
    assert (section, feature["strategies"]) == ("features", ["single_node_tp"])
    tuned, untuned = feature["modes"].values()
    assert (tuned["variants"], tuned["args"], untuned["args"]) == (["mxfp8"], [], [])
    assert tuned["hardware_overrides"] == {"b200": {"args": ["--a_b.c", "2", "--max-num-seqs", "64"]}}
    assert all(part in text for part in ("models/acme/Demo-1.yaml", "| Published | 8 |", "Gain: +20.0%"))
    assert "Not included" not in text


def test_the_only_variant_gets_an_override_of_its_strategy(export, tmp_path):
    only, out = PUBLISHED | {"is_only_variant": True}, tmp_path / "override.yaml"
    export("8 --enable-expert-parallel --no-b", "--out", str(out), published=only, env={"B": "2"})
    settings = {"extra_args": ["--no-b"], "extra_env": {"B": "2"}}
    assert yaml.safe_load(out.read_text()) == {
        "strategy_overrides": {"single_node_tep": {"hardware_overrides": {"b200": settings}}}
    }
    assert "did not measure the published command" in out.read_text()


def test_what_cannot_be_scoped_is_named_and_not_written(export):
    text = export("8 --api-key hunter2hunter2", env={"B": "2"}, simulated=True)
    assert yaml.safe_load(text) is None and "hunter2" not in text
    prose = text.replace("\n# ", " ")
    assert all(part in prose for part in ('{"B": "2"}', "without --a-b.c, A", "secret: api-key", "SIMULATED"))


@pytest.mark.parametrize("folder", ["/home/me/draft", "/home/me/draft/", "~/draft", "./draft"])
def test_a_local_copy_of_weights_is_exported_under_its_name(export, folder):
    words = '8 --a_b.c 1 --speculative-config {"method":"draft_model","model":"/home/me/draft"}'
    assert '{"method":"draft_model","model":"acme/Draft"}' in export(words, weights={"acme/Draft": folder})


def test_the_flags_of_a_wrapping_command_are_not_exported(export):
    text = export("8 --a_b.c 1 --x", wrapper=["numactl", "--interleave=all"])
    [feature] = yaml.safe_load(text)["features"].values()
    assert feature["modes"]["tuned"]["hardware_overrides"] == {"b200": {"args": ["--x"]}}
    assert "a command of its own" in text


def test_the_published_command_may_win(export):
    assert "nothing to change" in export("8 --x", throughput=900)


def test_a_run_that_init_did_not_write_needs_the_recipes(export, tmp_path):
    assert "Add --recipes" in export("4", published=None, status=2)
    site = publish(tmp_path / "site", MODEL, env={"A": "1"}, words=[])
    [feature] = yaml.safe_load(export("4", "--recipes", site, published=None))["features"].values()
    assert feature["modes"]["tuned"]["hardware_overrides"] == {
        "b200": {"args": ["--tensor-parallel-size", "4"]}
    }
