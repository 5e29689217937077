"""However a secret is written, it reaches the server and nothing that is shown or stored."""

import pytest

from sweep.core.redact import hide_argv, secrets_in
from sweep.plan.best_experiment import best_experiment
from sweep.plan.diff import json_lines
from sweep.plan.plan import make_plan

SMALL = ["model=smollm2_135m", "hardware=h100", "concurrency=1"]
SECRET = "made-up-value"

WRITTEN = [
    ("+load={headers:{X-Api-Key:%s}}", "+load={headers:{X-Api-Key:<hidden>}}"),
    (
        "+load={headers: {X-Tenant: '%s', Accept: text/plain}, seed: 30}",
        "+load={headers: {X-Tenant: '<hidden>', Accept: text/plain}, seed: 30}",
    ),
    ("+load={body:{api_key:%s,top_k:5}}", "+load={body:{api_key:<hidden>,top_k:5}}"),
    ("+load.headers.Helicone-Auth=Bearer %s", "+load.headers.Helicone-Auth=<hidden>"),
    ("+load.headers.X-Tenant=%s", "+load.headers.X-Tenant=<hidden>"),
    ("+workload.fixed.headers.X.Y=%s", "+workload.fixed.headers.X.Y=<hidden>"),
    ('+load.headers={"X-Tenant": "%s", "Host": "h"}', '+load.headers={"X-Tenant": "<hidden>", "Host": "h"}'),
    ('+load.body.extra_headers={"X-Tenant":"%s"}', '+load.body.extra_headers={"X-Tenant":"<hidden>"}'),
    ("+server={env:{HF_TOKEN:%s},args:{seed:12}}", "+server={env:{HF_TOKEN:<hidden>},args:{seed:12}}"),
    ('+arms={b:{args:{api-key:"%s, and more"}}}', '+arms={b:{args:{api-key:"<hidden>"}}}'),
    ("+axes={env:{HF_TOKEN:[%s,other]}}", "+axes={env:{HF_TOKEN:<hidden>}}"),
    ("+axes.args.extra=[{apiToken: %s}, {a: 2}]", "+axes.args.extra=[{apiToken: <hidden>}, {a: 2}]"),
    ("+server.env.EXTRA={'password': '%s'}", "+server.env.EXTRA={'password': '<hidden>'}"),
    (
        r'+server.args.extra={"inner":"{\"token\":\"%s\"}"}',
        r'+server.args.extra={"inner":"{\"token\":\"<hidden>\"}"}',
    ),
    ('+server.command=env HF_TOKEN="%s" vllm serve', '+server.command=env HF_TOKEN="<hidden>" vllm serve'),
    ("+server.env.OTEL_EXPORTER_OTLP_HEADERS=x-team=%s", "+server.env.OTEL_EXPORTER_OTLP_HEADERS=<hidden>"),
]


@pytest.mark.parametrize(("written", "stored"), WRITTEN)
def test_an_override_is_stored_without_its_secret(written, stored):
    plan = make_plan([*SMALL, written % SECRET])
    assert plan.command[-1] == stored
    shown = [*json_lines(plan), plan.notes, plan.config_yaml, [point.load_overrides for point in plan.points]]
    assert SECRET not in str(shown)
    assert SECRET in str(
        [
            (p.server.argv, p.server.env, p.load.settings.sent_headers, p.load.settings.body)
            for p in plan.points
        ]
    )
    assert any(SECRET in each for each in secrets_in([written % SECRET], {}))
    assert hide_argv([stored]) == [stored]


@pytest.mark.parametrize(
    "written",
    [
        "+load={headers:{X-Api-Key:${oc.env:GATEWAY_KEY}}}",
        "+load.headers.User-Agent=mine/2",
        "+load.headers.X-Tenant=null",
        "+load.session_headers=[X-Session-ID]",
        '+server.args.allowed-headers=["X-Team"]',
        "+grid.headers.tp=2",
    ],
)
def test_what_is_no_secret_is_stored_as_written(written, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", SECRET)
    plan = make_plan([*SMALL, written])
    assert plan.command[-1] == written and SECRET not in plan.config_yaml


@pytest.mark.parametrize(
    "written",
    [
        "+load={headers:{X-Tenant:%s]}}",
        "+load={headers:{X-Tenant:%s",
        "+notes.a={token:%s}",
        "api_key_env=%s",
    ],
)
def test_a_refusal_does_not_quote_the_secret(written, cli):
    status, output, errors = cli("plan", *SMALL, written % SECRET)
    assert status == 2 and SECRET not in output + errors


@pytest.mark.parametrize(
    ("header", "reruns"), [("Helicone-Auth=", False), ("X-Gateway=Bearer ", False), ("X-Route=", True)]
)
def test_a_new_credential_reruns_nothing_and_any_other_header_does(header, reruns):
    first, second = (make_plan([*SMALL, f"+load.headers.{header}{value}"]).points[0] for value in "ab")
    assert (first.id != second.id) == reruns


@pytest.mark.parametrize(
    ("written", "variable", "value"),
    [
        ("+load={headers:{X-Tenant:%s}}", "X_TENANT", SECRET),
        ('+load.headers={"X-Tenant": "%s"}', "HEADERS", f'{{"X-Tenant": "{SECRET}"}}'),
    ],
)
def test_best_yaml_reads_a_header_from_the_environment(written, variable, value, conf, monkeypatch):
    plan = make_plan([*SMALL, written % SECRET])
    text = best_experiment(plan, plan.works[0].server.recipe_id)
    assert SECRET not in text
    monkeypatch.setenv(variable, value)
    [point] = make_plan(["+exp=best"], conf(exp__best=text)).points
    assert point.load.settings.sent_headers == (("X-Tenant", SECRET),)
