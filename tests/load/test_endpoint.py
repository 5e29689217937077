"""The whole command against a server that someone else runs: reaching it, and losing it."""

import signal
import socket
import ssl
import subprocess
import sys
import threading
import time

import pyarrow.parquet as pq
import pytest

from tests.load.server import frozen, healthy

KEY = "sk-do-not-keep-me"


@pytest.mark.parametrize(
    ("given", "prefix"), [("/", ""), ("/v1", ""), ("/v1/completions", ""), ("/team/a/v1/", "/team/a")]
)
def test_a_url_may_be_given_in_any_usual_form(given, prefix, serve, sweep):
    server = serve()
    assert sweep(server.url + given).status == 0
    assert {call.path for call in server.calls} == {f"{prefix}/v1/completions"}


def test_chat_goes_to_its_own_route_under_the_servers_model_name(serve, sweep):
    server = serve(model={"id": "served"})
    [row] = sweep(server.url, "load.api=chat").points
    assert {(call.path, call.request["model"]) for call in server.calls} == {
        ("/v1/chat/completions", "served")
    }
    assert (row["total_input_tokens"], row["total_output_tokens"]) == (8 * 32, 8 * 4)


def test_an_unreachable_url_is_reported_in_seconds(sweep):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        began = time.monotonic()
        run = sweep(f"http://127.0.0.1:{closed.getsockname()[1]}", "concurrency=[1,2]")
    assert time.monotonic() - began < 10
    assert (run.status, [row["status"] for row in run.points]) == (1, ["unreachable"] * 2)
    assert "Cannot reach http://127.0.0.1" in run.output


@pytest.mark.parametrize(("code", "status"), [(401, "probe_failed"), (502, "unreachable")])
def test_a_server_that_turns_us_away_gets_no_load(code, status, serve, sweep):
    server = serve()
    server.models = (code, {})
    assert [row["status"] for row in sweep(server.url).points] == [status]
    assert not server.calls


def test_points_that_were_lost_with_the_server_are_run_by_the_same_command(serve, sweep):
    async def script(call):
        if call.number < 8:  # in the second point
            return await healthy(call)
        call.server.die()
        return await frozen(call)

    dying = serve(script)
    first = sweep(dying.url, "concurrency=[1,2,4]")
    assert (first.status, [row["status"] for row in first.points]) == (
        1,
        ["ok", "unreachable", "unreachable"],
    )
    dying.stop()
    revived = serve(port=dying.port)
    second = sweep(revived.url, "concurrency=[1,2,4]")
    assert (second.status, [row["status"] for row in second.points]) == (0, ["ok"] * 3)
    assert len(revived.prompts) == 4 * (1 + 2 + 4)  # it may have come back with other flags


def test_requests_that_cannot_connect_or_are_never_sent_are_each_recorded(serve, measure):
    async def script(call):
        call.server.die()
        await frozen(call)

    row, records = measure(serve(script), concurrency=4, num_requests=50)
    assert (len(records), row["failed"], row["status"]) == (50, 50, "unreachable")
    assert row["failures"]["unreachable"] >= 3 and row["failures"]["not_sent"] >= 30


def test_ctrl_c_during_load_keeps_the_points_that_had_finished(serve, command, tmp_path):
    loaded = threading.Event()

    async def script(call):
        if call.number <= 4:
            return await healthy(call)
        loaded.set()
        return await frozen(call)

    argv = [sys.executable, "-m", "sweep", *command(serve(script).url, "concurrency=[1,2]")]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        loaded.wait(60)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert pq.read_table(tmp_path / "results/points.parquet")["status"].to_pylist() == ["ok"]


@pytest.fixture
def tls(tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -days 1"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(
        ["openssl", *request.split(), *files.split()], cwd=tmp_path, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return context


def test_https_carries_the_key_and_nothing_that_is_kept_holds_it(tls, serve, sweep, tmp_path, monkeypatch):
    async def script(call):
        await (call.reply(401, {"error": f"{KEY} is over quota"}) if call.number == 1 else healthy(call))

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    server = serve(script, tls=tls)
    run = sweep(server.url, f"api_key={KEY}", "prompt_format=ids", "isl=100000")
    [row] = run.points
    assert (row["total_input_tokens"], row["failures"]) == (7 * 100_000, {"http_401": 1})
    assert all(f"Authorization: Bearer {KEY}\r\n" in head for head in server.heads)
    assert "is over quota" in run.output
    kept = [
        str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else path.read_text()
        for path in run.folder.rglob("*.*")
    ]
    assert not any(KEY in text for text in (run.output, *kept))


def test_an_untrusted_certificate_is_refused(tls, serve, sweep):
    server = serve(tls=tls)
    run = sweep(server.url, f"api_key={KEY}")
    assert (run.status, server.heads) == (1, [])
    assert "CERTIFICATE_VERIFY_FAILED" in run.output


def test_a_refused_test_request_is_tried_again_by_the_same_command(serve, sweep):
    async def script(call):
        await call.reply(401, {"error": "wrong key"})

    server = serve(script, first=script)
    assert [row["status"] for row in sweep(server.url).points] == ["probe_failed"]
    server.stop()
    assert sweep(serve(port=server.port).url).status == 0


@pytest.mark.parametrize("requests", [3, 40])
def test_a_run_does_not_import_arrows_slow_compute_module(requests, serve, command, tmp_path):
    # Arrow imports pandas wherever that is installed, and pandas imports the module.
    (tmp_path / "pandas.py").write_text("raise ImportError")
    path = f"import sys; sys.path.insert(0, '{tmp_path}')"
    program = f"{path}; from sweep.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    words = command(serve().url, f"num_requests={requests}")
    modules = subprocess.check_output([sys.executable, "-c", program, *words], text=True).split()
    assert "sweep.load.window" in modules and "pyarrow.compute" not in modules
