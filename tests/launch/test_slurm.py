import signal
from contextlib import suppress

import psutil
import pytest

from tests.cluster.sweeps import Drill, command_of, matching
from tests.launch.slurm import Slurm

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]
_OURS = ("ray", "sweep")


@pytest.fixture
def slurm(network, tmp_path_factory):
    return Slurm(network, tmp_path_factory.mktemp("slurm"))


@pytest.mark.slow
def test_a_job_that_is_stopped_in_any_way_resumes_when_submitted_again(slurm, network, tmp_path):
    odd = "+server.env.ODD=two words; $HOME 'quoted'"
    run = Drill(tmp_path, "simulate=true", "repeats=4", "osl=100", "concurrency=[1,2,3,4,5,6,7,8]", odd)
    tokens = set()

    def interrupt(how):
        job = slurm.submit(run)
        run.wait_for_points(2)
        tokens.update(p.environ()["RAY_AUTH_TOKEN"] for p in network.processes() if p.name() == "raylet")
        assert not [command_of(p) for token in tokens for p in matching(network.processes(), token)]
        stops = run.output.count("the same command resumes")
        how(job)
        outcome = slurm.outcome(job)
        network.assert_gone(*_OURS)
        assert run.output.count("the same command resumes") == stops + 1, run.output
        assert {row["status"] for row in run.history()} == {"ok"}
        assert len(run.results.points) == len(run.history()) < 32
        return outcome

    def terminate_everything(job):
        """As Slurm does where it tracks a job by cgroup, and in the worst order: the driver last."""
        ours = [p for p in network.processes() if "SLURM_JOB_ID" in p.environ() and p.name() != "slurmstepd"]
        for process in sorted(ours, reverse=True, key=psutil.Process.create_time):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGTERM)

    assert interrupt(lambda job: slurm.ask("scancel", "--batch", "--signal=TERM", job)) == ("FAILED", 143)
    assert interrupt(lambda job: slurm.ask("scancel", job))[0] == "CANCELLED"  # as at the time limit
    assert interrupt(terminate_everything) == ("FAILED", 143)
    assert slurm.outcome(slurm.submit(run)) == ("COMPLETED", 0), run.output

    run.assert_each_point_once()
    assert len({row["node"] for row in run.results.points}) == 2
    assert {dict(row["env"])["ODD"] for row in run.results.points} == {odd.partition("=")[2]}
    assert len(tokens) == 3
    network.assert_gone(*_OURS)
    assert not list(network.ray_folder.iterdir())
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(token.encode() in saved for token in tokens)


def test_the_job_exits_with_the_sweeps_status(slurm, network, tmp_path):
    run = Drill(tmp_path, "simulate=true", "+server.env.SWEEP_STAND_IN=die_at_boot=1")
    assert slurm.outcome(slurm.submit(run)) == ("FAILED", 1), run.output
    assert {row["status"] for row in run.results.points} == {"boot_failed"}
    assert slurm.outcome(slurm.submit(run, "concurency=1")) == ("FAILED", 2), run.output
    network.assert_gone(*_OURS)


@pytest.mark.slow
def test_the_job_goes_on_when_slurm_marks_a_worker_node_down(slurm, tmp_path):
    run = Drill(tmp_path, "simulate=true", "repeats=4", "osl=100", "concurrency=[1,2,3,4]")
    job = slurm.submit(run)
    run.wait_for_points(1)
    slurm.ask("scontrol", "update", "NodeName=two", "State=DOWN", "Reason=test")
    assert slurm.ask("squeue", "--noheader", f"--jobs={job}", "--format=%T %N") == "RUNNING one"
    assert slurm.outcome(job) == ("COMPLETED", 0), run.output
    assert "Resuming" not in run.output  # it was not requeued
    run.assert_each_point_once()
