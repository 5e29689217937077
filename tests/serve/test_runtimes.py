import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sweep.core.errors import Failure
from sweep.node.process import Command, Process
from sweep.plan.plan import make_plan
from sweep.runtimes import stage_runtime
from sweep.runtimes.base import Launch
from sweep.runtimes.weights import own_folder
from tests.serve.booting import finish


def server_of(*overrides):
    return make_plan(["+exp=quickstart", "engine=vllm", *overrides]).works[0].server


def wheel(folder, version):
    """A package named vllm that holds only its version."""
    path, info = folder / f"vllm-{version}-py3-none-any.whl", f"vllm-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("vllm.py", f"print('{version}')")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return os.environ | {"UV_OFFLINE": "1"}


def test_two_versions_get_an_environment_each_built_once(tmp_path, offline):
    old, new = (server_of(f"server.requirements={wheel(tmp_path, version)}") for version in ("1.0", "2.0"))
    with ThreadPoolExecutor() as pool:
        said = list(pool.map(lambda server: list(stage_runtime(server, offline)), [old, old, new]))
    assert sorted(map(bool, said)) == [False, True, True]
    for server, version in ((old, "1.0"), (new, "2.0")):
        installed = finish(stage_runtime(server, offline))
        command = installed.command(Launch("x", server.runtime, ["python3", "-m", "vllm"]), offline)
        assert subprocess.check_output(command.argv, env=command.env, text=True).strip() == version


def test_the_first_boot_saves_bytecode_for_the_next(tmp_path, offline):
    server = server_of(f"server.requirements={wheel(tmp_path, '1.0')}")
    installed = finish(stage_runtime(server, offline))
    launch = Launch("x", server.runtime, ["python3", "-c", "import vllm"])
    command = installed.command(launch, offline | {"PYTHONDONTWRITEBYTECODE": "1"})
    subprocess.run(command.argv, env=command.env, check=True)
    assert list(tmp_path.glob("cache/**/__pycache__/vllm.*.pyc"))


def test_a_failed_install_names_its_cause_and_is_not_taken_for_whole(offline):
    server = server_of("server.requirements=./no-such-1.0-py3-none-any.whl")
    for _ in range(2):
        with pytest.raises(Failure, match="no-such"):
            list(stage_runtime(server, offline))


def test_a_missing_engine_says_how_to_get_it():
    with pytest.raises(Failure, match="runtime=venv"):
        list(stage_runtime(server_of("runtime=host", "server.command=no-such-vllm serve"), os.environ))


def test_a_host_server_sees_only_its_own_gpus():
    server = server_of("runtime=host", f"server.command={sys.executable} serve.py")
    installed = finish(stage_runtime(server, os.environ))
    env = installed.command(Launch("x", server.runtime, server.argv, gpu_ids=("4", "5")), {}).env
    assert env["CUDA_VISIBLE_DEVICES"] == "4,5"


def test_a_missing_weights_folder_is_named(tmp_path):
    with pytest.raises(Failure, match="gone"):
        own_folder(str(tmp_path / "gone"))


def test_the_cause_of_a_death_is_the_first_error_not_its_echo():
    log = (
        "INFO loading\n(EngineCore) ValueError: No available memory for the cache blocks.\n"
        "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}\nbye"
    )
    with Process(
        Command([sys.executable, "-c", f"print({log!r}); exit(1)"], os.environ), stop_s=1
    ) as process:
        assert process.exit_status(wait_s=60) == 1
        assert process.cause() == "(EngineCore) ValueError: No available memory for the cache blocks."


def test_dynamos_complaints_about_our_health_checks_do_not_hide_what_it_was_doing():
    poll = "ERROR tower_http::trace::on_failure: response failed classification=Status code: 503"
    with Process(Command(["printf", rf"Capturing CUDA graphs\n{poll}\n"], os.environ), stop_s=1) as process:
        assert process.exit_status(wait_s=60) == 0
        assert process.cause() == "Capturing CUDA graphs"


def test_a_wrapper_on_the_host_runs_the_python_that_the_users_shell_would():
    server = server_of("runtime=host", "+server.command=env python3 -c 'import sys; print(sys.prefix)'")
    environ = os.environ | {"PATH": f"{sys.prefix}/bin:/usr/bin"}
    installed = finish(stage_runtime(server, environ))
    command = installed.command(Launch("wrapped", server.runtime, server.program, {}, {}), environ)
    assert subprocess.check_output(command.argv, env=command.env, text=True).strip() == sys.prefix
