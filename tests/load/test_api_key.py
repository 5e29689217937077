"""A key goes to an endpoint only if the user gave it for this run, and it goes nowhere else."""

import os
import sys

import pyarrow.parquet as pq
import pytest

from sweep.measure.engine_client import client_runner
from sweep.model import Runtime
from sweep.runtimes.base import Launch
from sweep.runtimes.python import Environment
from tests.load.server import Server, healthy

KEY = "sk-made-up-key"


@pytest.fixture(autouse=True)
def key_in_the_shell(command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def stored(run):
    return run.output + str([path.read_bytes() for path in run.folder.rglob("*") if path.is_file()])


def test_the_shells_key_is_not_sent_unasked(serve, sweep):
    server = serve()
    assert sweep(server.url).status == 0
    assert server.heads and not [head for head in server.heads if "authorization" in head.lower()]


def test_a_named_variable_is_sent_with_every_request_and_only_its_name_is_stored(serve, sweep):
    server = serve()
    run = sweep(server.url, "api_key_env=OPENAI_API_KEY")
    assert run.status == 0 and all(f"Bearer {KEY}\r\n" in head for head in server.heads)
    assert "api_key_env=OPENAI_API_KEY" in run.points[0]["load_command"] and KEY not in stored(run)


@pytest.mark.parametrize(
    ("models_status", "overrides"), [(401, []), (200, []), (200, ["checks_only=true", "eval=eos"])]
)
def test_a_401_says_how_to_give_a_key(models_status, overrides, serve, sweep):
    async def refuse(call):
        await call.reply(401, {"error": "Unauthorized"})

    server = serve(refuse, refuse)
    server.models = (models_status, server.models[1])
    run = sweep(server.url, *overrides)
    assert run.status == 1 and "add api_key_env=NAME" in run.output


@pytest.mark.parametrize("overrides", [[], ["checks_only=true", "eval=eos"]])
def test_no_request_follows_a_redirect(overrides, serve, sweep):
    elsewhere = serve()

    class Redirecting(Server):
        async def route(self, head, length, reader, writer, reused):
            await reader.readexactly(length)
            location = elsewhere.url + head.split()[1]
            writer.write(f"HTTP/1.1 307 -\r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n".encode())

    server = serve(kind=Redirecting)
    run = sweep(server.url, "model=model", "api_key_env=OPENAI_API_KEY", *overrides)
    assert run.status == 1 and "HTTP 307" in run.output
    assert len(server.heads) > 1 and not elsewhere.heads


def test_an_engines_own_client_inherits_no_key_and_no_proxy(tmp_path):
    environ = os.environ | {"API_KEY": KEY, "http_proxy": "http://127.0.0.1:1", "no_proxy": ""}
    run = client_runner(Environment("", ""), Launch("client", Runtime(), ()), environ)
    program = (
        "import os, sys, urllib.request; "
        "keys = [os.environ.get(name) for name in ('OPENAI_API_KEY', 'API_KEY')]; "
        "print(*keys, bool(urllib.request.proxy_bypass('127.0.0.1')), file=open(sys.argv[1], 'a'))"
    )
    for given in ({}, {"OPENAI_API_KEY": "given"}):
        run([sys.executable, "-c", program, str(tmp_path / "seen")], given, [], 30)
    assert (tmp_path / "seen").read_text() == "None None True\ngiven None True\n"


@pytest.mark.parametrize("others", [["load.max_failed_fraction=0.5"], ["checks_only=true", "eval=eos"]])
def test_a_header_that_the_server_quotes_is_in_no_file_and_no_output(others, serve, sweep):
    async def quoting(call):
        await (
            call.reply(400, {"error": f"There is no tenant {KEY}."}) if call.number == 1 else healthy(call)
        )

    server = serve(quoting)
    run = sweep(server.url, f"+load={{headers:{{X-Tenant:{KEY}}}}}", *others)
    assert all(f"X-Tenant: {KEY}" in head for head in server.heads)
    tables = [pq.read_table(path).to_pylist() for path in run.folder.rglob("*.parquet")]
    assert "There is no tenant <hidden>" in str(tables) and KEY not in str(tables) + stored(run)
