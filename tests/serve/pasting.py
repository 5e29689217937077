"""Pastes a report's commands into a shell."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager

from tests.serve.booting import eventually


def blocks_of(folder):
    """The first server's commands in report.md, and then its loads."""
    report = (folder / "report.md").read_text().partition("## Commands")[2]
    return re.findall(r"```sh\n(.*?)\n```", report, re.DOTALL)[:2]


def url_in(load_commands):
    return re.search(r"url=(\S+)", load_commands)[1]


@contextmanager
def pasted(script, env, enter=()):
    """On leaving, it presses Ctrl-C, which must stop every process that the script started."""
    shell = subprocess.Popen([*enter, "bash"], env=env, stdin=subprocess.PIPE, start_new_session=True)
    try:
        with shell.stdin:
            shell.stdin.write(script.encode() + b"\n")
        yield shell
        os.killpg(shell.pid, signal.SIGINT)
        shell.wait(60)
        eventually(lambda: not _signal_group(shell.pid, 0), within_s=60)
    finally:
        _signal_group(shell.pid, signal.SIGKILL)


def _signal_group(group, number):
    try:
        os.killpg(group, number)
    except ProcessLookupError:
        return False
    return True
