from dataclasses import replace

from sweep.core.command_line import flags_in
from sweep.model.server import Server

SERVER = Server(
    "org/model",
    "org/model",
    engine="vllm",
    program=("vllm", "serve"),
    checkpoint="org/model",
    flags={"seed": 1, "enable-prefix-caching": False, "attention-config.backend": "X"},
    spellings={"attention-config.backend": "attention_config.backend"},
)


def test_the_command_is_the_program_then_the_checkpoint_then_the_flags():
    flags = "--seed 1 --no-enable-prefix-caching --attention_config.backend X"
    assert " ".join(SERVER.argv) == f"vllm serve org/model {flags}"


def test_a_flag_given_at_launch_is_added_or_replaces_the_planned_one():
    assert SERVER.command({"port": 8000}) == (*SERVER.argv, "--port", "8000")
    assert SERVER.command({"seed": 2}) == tuple("2" if word == "1" else word for word in SERVER.argv)


def test_flags_that_give_the_same_words_give_the_same_id():
    reordered = dict(reversed((SERVER.flags | {"seed": "1"}).items()))
    assert replace(SERVER, flags=reordered).id == SERVER.id != replace(SERVER, flags={"seed": 2}).id


def test_shown_flags_hide_secrets():
    server = replace(SERVER, flags={"api-key": ["first", "second"], "seed": 1})
    assert server.shown_flags == {"api-key": ["--api-key", "<hidden>", "<hidden>"], "seed": ["--seed", "1"]}


def test_a_stored_command_splits_back_into_its_flags():
    flags = flags_in(["vllm", "serve", "m", "--sizes", "1", "-2", "--eager", "--lora=a=b"])
    assert flags == {
        "command": ["vllm", "serve", "m"],
        "--sizes": ["1", "-2"],
        "--eager": [],
        "--lora": ["a=b"],
    }
    assert flags_in([]) == {}
