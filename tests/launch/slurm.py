"""A real Slurm of two nodes, inside a network namespace."""

import os
import re
import socket
import subprocess

from tests.cluster.network import require
from tests.cluster.sweeps import ROOT, until

_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=one,two Default=YES State=UP
"""


class Slurm:
    def __init__(self, network, folder):
        require("munged", "slurmctld", "slurmd", "sbatch")
        self._network, self._folder = network, folder
        (folder / "slurm.conf").write_text(
            _CONF.format(host=socket.gethostname().split(".")[0], folder=folder)
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        self._daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, "munge")
        self._daemon("slurmctld", "-D")
        for node in ("one", "two"):
            self._daemon("slurmd", "-D", "-N", node)
        until(lambda: self.ask("sinfo", "--noheader", "--format=%D %t") == "2 idle", "two idle nodes")

    def ask(self, *argv):
        return self._start(*argv, stdout=subprocess.PIPE, text=True).communicate()[0].strip()

    def submit(self, run, *more):
        options = ("--parsable", "--nodes=2", f"--output={run.log}", f"--chdir={run.folder}")
        return self.ask("sbatch", *options, ROOT / "launch/slurm.sbatch", *run.words, *more)

    def outcome(self, job):
        """Its state and exit status, once it has ended."""

        def ended():
            found = re.search(
                r"JobState=(\w+).* ExitCode=(\d+)", self.ask("scontrol", "-o", "show", "job", job)
            )
            return found[1] not in ("PENDING", "RUNNING", "COMPLETING") and (found[1], int(found[2]))

        return until(ended, f"job {job}", wait_s=240)

    def _start(self, *argv, **options):
        return self._network.start(*argv, env={"SLURM_CONF": str(self._folder / "slurm.conf")}, **options)

    def _daemon(self, *argv):
        with (self._folder / "daemons.log").open("a") as log:
            self._start(*argv, stdout=log, stderr=log)
