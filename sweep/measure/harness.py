"""Installs a harness and fetches its data before any GPU is taken, and later runs it on a server's node."""

import json
import re
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import TypeGuard

from sweep.core.errors import Failure, Status, UsageError
from sweep.core.files import cache_dir, write_text
from sweep.core.redact import HIDDEN, hide_argv, scrub, secrets_in
from sweep.evals import Grade, Reply
from sweep.evals.base import remedy_for
from sweep.evals.client import EvalClient
from sweep.evals.harness import KEY_VARIABLE, Harness, Output
from sweep.measure.harness_relay import HarnessRelay
from sweep.model import Runtime
from sweep.model.point import AnyEval
from sweep.node.process import Command, Process
from sweep.runtimes.base import Download, Finding, Problem, Unchecked, build_lock, own_architecture
from sweep.runtimes.python import is_built, stage_venv, venv_folder

_STOP_S = 2
_BAR = re.compile(r" *\d+%\|")  # follows the label of one of tqdm's progress bars
_CURSOR_UP = "\x1b[A"
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "DO_NOT_TRACK": "1"}
# These would lead a harness out of its own environment, or away from the data that were fetched for it.
_NOT_INHERITED = (
    *("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "XDG_CACHE_HOME", "NLTK_DATA", "LOCAL_RANK"),
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_TOKEN_PATH"),
)
_TRIAL_REPLY = {"choices": [{"index": 0, "message": {"content": "0"}, "finish_reason": "stop"}]}


def is_harness(eval: AnyEval) -> TypeGuard[Harness]:
    return isinstance(eval, Harness) and eval.runs_its_program


def harnesses_among(evals: Iterable[AnyEval]) -> list[Harness]:
    return list(filter(is_harness, evals))


class Installation:
    """A harness's environment and data in one machine's cache folder. They need not be there yet."""

    def __init__(self, harness: Harness, environ: Mapping[str, str]) -> None:
        self._harness, self._environ = harness, environ
        self._runtime = Runtime("venv", requirements=harness.requirements)
        self._venv = venv_folder(self._runtime, environ, own_architecture())
        self._home = cache_dir(environ) / "harnesses" / harness.program
        # Written once a trial has worked, so it also says that the data are here.
        self._trial = self._home / "trials" / f"{harness.trial_id}.json"
        self._data_name = f"the data of {harness.program}'s {harness.task}"

    @property
    def needs_tokenizer(self) -> bool:
        """For a harness that is staged."""
        return bool(json.loads(self._trial.read_bytes())["needs_tokenizer"])

    def check(self, stall_s: float) -> Iterator[Finding]:
        """Downloads nothing."""
        harness = self._harness
        if not is_built(self._venv):
            yield Download(" ".join(hide_argv(harness.requirements)), str(self._venv.parent))
        if self._trial.exists():
            return
        if not is_built(self._venv):
            yield Unchecked(f"Whether {harness.program} has the task {harness.task}. `stage` finds that out.")
        else:
            with self._start(harness.task_check(self._venv / "bin"), self._offline_env()) as process:
                if process.exit_status(wait_s=stall_s):
                    yield Problem(f"eval.{harness.name}.task: {process.cause()}", "")
                    return
        yield Download(self._data_name, str(self._home))

    def stage(self, stall_s: float) -> Generator[str, None, None]:
        """Yields lines of progress, and raises Failure if the harness could not run its task here."""
        try:
            self._harness.check_data()
            yield from stage_venv(self._runtime, self._environ)
            if self._trial.exists():
                return
            yield f"Fetching {self._data_name} into {self._home}, and trying one question. This is done once."
            with build_lock(self._trial):
                if not self._trial.exists():
                    self._try(stall_s)
        except (UsageError, OSError) as error:
            raise Failure(Status.SETUP_FAILED, str(error)) from None

    def _try(self, stall_s: float) -> None:
        """No model answers a trial. It shows that the task, the arguments and the packages are right."""
        from huggingface_hub import get_token

        harness, reply = self._harness, Reply(http_status=200, body=json.dumps(_TRIAL_REPLY).encode())
        env = self._env(self._environ)
        if token := self._environ.get("HF_TOKEN") or get_token():  # for a gated data set, such as GPQA
            env["HF_TOKEN"] = token
        with HarnessRelay(lambda: nullcontext(lambda request: reply), "trial", None) as relay:
            arguments = harness.trial_arguments(relay.target)
            output, log = self._run(arguments, env, relay, stall_s, is_trial=True)
        if isinstance(output, Failure):
            write_text(path := self._trial.with_suffix(".log"), log)
            raise UsageError(f"eval.{harness.name} cannot run {harness.task}. {output} Its log is {path}.")
        write_text(self._trial, json.dumps({"needs_tokenizer": output.needs_tokenizer}))

    def grade(self, client: EvalClient, tokenizer: Path | None) -> tuple[Grade, str]:
        """Runs the harness against the client's server. Returns its grade and its log."""
        harness, target = self._harness, client.target
        try:
            harness.check_data()
            tokenizer = tokenizer if self.needs_tokenizer else None
            with HarnessRelay(client.connection, target.model, client.context) as relay:
                arguments = harness.arguments(relay.target, client.context, tokenizer)
                output, log = self._run(arguments, self._offline_env(), relay, client.timeout_s)
        except (UsageError, OSError) as error:
            return Grade({"status": Status.SETUP_FAILED, "error": str(error)}), ""
        if isinstance(output, Failure):
            grade = Grade({"status": output.status, "error": output.message})
        else:
            for answer in output.answers:
                answer["error"] = answer["error"] and (relay.last_error or answer["error"])
            grade = harness.judge_output(output, _all_turned_away(relay))
        typed = harness.typed_command(
            self._venv / "bin",
            harness.arguments(target, client.context, tokenizer),
            target.api_key and HIDDEN,
        )
        settings = [f"{name}={value}" for name, value in self._offline_settings.items()]
        command = hide_argv(["env", "-C", str(self._working_folder), *settings, *typed])
        log = scrub(log.replace(relay.target.url, target.origin), target.secrets)
        return Grade(grade.columns | {"harness_command": command}, grade.answers), log

    def _run(
        self,
        arguments: list[str],
        env: dict[str, str],
        relay: HarnessRelay,
        stall_s: float,
        is_trial: bool = False,
    ) -> tuple[Output | Failure, str]:
        harness, log = self._harness, ""
        with tempfile.TemporaryDirectory(prefix="sweep-", ignore_cleanup_errors=True) as folder:
            argv = [
                *harness.launcher(self._venv / "bin"),
                *arguments,
                *harness.output_arguments(Path(folder)),
            ]
            with self._start(argv, env | {KEY_VARIABLE: str(relay.target.api_key)}) as process:
                failure, status = None, None
                while not failure and status is None:
                    status = process.exit_status(wait_s=0.1)
                    log += (news := process.new_log())
                    # A download shows its progress only there. But sgl-eval's bars tick even when it hangs.
                    if is_trial and news and not relay.has_been_asked:
                        relay.active_at = time.monotonic()
                    failure = _failure(harness.program, process, relay, stall_s)
                process.stop()
                log = _last_states(log + process.new_log())
            if failure:
                return failure, log
            try:
                return harness.read_output(Path(folder), relay.finish_reason), log
            except (OSError, ValueError, LookupError) as error:
                message = f"{harness.program} left no results that can be read: {error!r}."
                return Failure(Status.CLIENT_DIED, message), log

    def _start(self, argv: Sequence[str], env: Mapping[str, str]) -> Process:
        self._home.mkdir(parents=True, exist_ok=True)
        return Process(Command(["env", "-C", str(self._working_folder), *argv], env), _STOP_S)

    @property
    def _working_folder(self) -> Path:
        data = self._harness.data
        return Path(data) if data and Path(data).is_dir() else self._home

    @property
    def _own_folders(self) -> dict[str, str]:
        """sgl-eval and NLTK keep their downloads in the home folder, and cannot be told otherwise."""
        return {"HOME": str(self._home), "HF_HOME": str(self._home / "huggingface")}

    @property
    def _offline_settings(self) -> dict[str, str]:
        return self._own_folders | {"HF_HUB_OFFLINE": "1"}

    def _env(self, inherited: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
        direct = ",".join(filter(None, ["127.0.0.1", kept.get("no_proxy") or kept.get("NO_PROXY")]))
        own = {"no_proxy": direct, "NO_PROXY": direct, "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
        return kept | own | _NO_TELEMETRY | self._own_folders

    def _offline_env(self) -> dict[str, str]:
        """It has no secrets, since some tasks run the code that a model writes."""
        harmless = {name: value for name, value in self._environ.items() if not secrets_in((), {name: value})}
        return self._env(harmless) | self._offline_settings


def stage_harnesses(
    harnesses: Iterable[Harness], environ: Mapping[str, str], stall_s: float
) -> Generator[str, None, None]:
    for harness in harnesses:
        yield from Installation(harness, environ).stage(stall_s)


def check_harnesses(
    harnesses: Iterable[Harness], environ: Mapping[str, str], stall_s: float
) -> list[Finding]:
    findings: list[Finding] = []
    for harness in harnesses:
        try:
            harness.check_data()
            findings += Installation(harness, environ).check(stall_s)
        except (UsageError, OSError) as error:
            findings.append(Problem(str(error), ""))
    return findings


def _failure(program: str, process: Process, relay: HarnessRelay, stall_s: float) -> Failure | None:
    """Why the harness has failed or has to be stopped, if it has."""
    status = process.exit_status()
    if relay.lack:
        return Failure(Status.UNSUPPORTED, relay.lack)
    if status and (failures := relay.failures):
        return _servers_fault(relay, f"{program} stopped at a failed request: {failures[0].error}")
    if status:
        return Failure(Status.CLIENT_DIED, f"{program} exited with status {status}: {process.cause()}")
    return _stall(program, relay, stall_s) if status is None else None


def _stall(program: str, relay: HarnessRelay, stall_s: float) -> Failure | None:
    now, owed_since, patience_s = time.monotonic(), relay.owed_since, max(stall_s, relay.budget_s)
    if owed_since and now - owed_since > patience_s:
        error = f" The last error: {relay.last_error}" if relay.failures else ""
        return _servers_fault(relay, f"The server answered nothing for {patience_s:g} s.{error}")
    if not owed_since and now - relay.active_at > stall_s:
        message = f"{program} was stopped after {stall_s:g} s with no request."
        return Failure(Status.CLIENT_DIED, f"{message} If it is only slow, raise timeouts.stall_s.")
    return None


def _all_turned_away(relay: HarnessRelay) -> bool:
    failures = relay.failures
    return bool(failures) and all(reply.turned_away for reply in failures)


def _servers_fault(relay: HarnessRelay, message: str) -> Failure:
    """As for any eval, a server that never saw the questions has not failed them."""
    errors = [str(reply.error) for reply in relay.failures]
    if errors and (remedy := remedy_for(errors)):
        return Failure(Status.UNSUPPORTED, f"The server cannot take this eval. {remedy} {message}")
    return Failure(Status.REQUESTS_FAILED if _all_turned_away(relay) else Status.CHECK_FAILED, message)


def _last_states(log: str) -> str:
    """Keeps only the last state of each progress bar. sgl-eval draws each of its bars twice a second."""
    lines = [line for line in log.replace(_CURSOR_UP, "").splitlines() if line.strip()]
    kept: list[str] = []
    for are_bars, run in groupby(lines, lambda line: bool(_BAR.search(line))):
        if are_bars:
            kept += {_BAR.split(line)[0]: line for line in run}.values()
        else:
            kept += run
    return "".join(f"{line}\n" for line in kept)
