"""`warpvane repair` on a real Slurm controller."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import run_json
from tests.support.doctor import doctor, said
from tests.support.repair_cluster import EVICTS, HANDS_OVER, TAKES, SlurmRepairs
from tests.support.services import wait_for
from tests.support.slurm import slurm_cluster

NODE = SlurmRepairs.NODE


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def repairs(slurm, fleet, monkeypatch):
    yield SlurmRepairs(slurm, fleet, monkeypatch)
    slurm.cancel_all()
    slurm.paste("scontrol update NodeName=gpu-1 State=RESUME")


def test_a_node_goes_from_xid_79_back_into_service_though_killed_at_every_point(repairs, slurm):
    repairs.script("remedy")
    repairs.script("diagnostic")
    victim = slurm.submit("--nodelist=gpu-1 --gres=gpu:1")
    wait_for(lambda: victim in slurm.running(), "the job to start")
    # One that has no GPU and forbids requeueing.
    bystander = slurm.submit("--nodelist=gpu-1 --no-requeue")
    wait_for(lambda: bystander in slurm.running(), "the job to start")
    repairs.break_gpu(NODE)
    (planned,) = run_json("repair")["repairs"]
    assert (planned["evicts"], planned["waits_for"]) == ([f"job {victim}"], [f"job {bystander}"])
    assert repairs.apply_through_kills() == ["scontrol State=DRAIN", "scontrol requeue"]
    assert repairs.shown().startswith("draining warpvane/repair ")
    assert list(slurm.running()) == [bystander]
    repairs.pass_minutes(11)
    # Slurm may take a moment to end the job, or not.
    effects = repairs.apply_through_kills()
    wait_for(lambda: repairs.shown().startswith("drained"), "the jobs to end")
    assert effects + repairs.apply_through_kills() == ["scancel --nodelist", "run remedy"]
    assert slurm.paste("squeue --noheader --format='%i %T'").stdout.split() == [victim, "PENDING"]
    assert (repairs.apply_after(1), repairs.state(NODE)) == ([], "in_repair")
    repairs.reboot(NODE)
    repairs.finish("remedy")
    assert (repairs.apply_through_kills(), repairs.apply_after(5)) == ([], ["clean"])
    repairs.pass_minutes(6)
    assert repairs.apply_through_kills() == ["run diagnostic"]
    repairs.finish("diagnostic")
    assert repairs.apply_through_kills() == []
    repairs.pass_minutes(3)
    assert repairs.apply_through_kills() == ["scontrol State=RESUME"]

    repairs.wait_for_answer()
    repairs.pass_minutes(1)
    assert repairs.steps() == [
        *(*TAKES, *EVICTS, *EVICTS, *HANDS_OVER),
        *("checking", "clean", "starting_diagnostic", "diagnosing", "returning", "returned"),
    ]
    assert repairs.runs("remedy") == repairs.runs("diagnostic") == ["gpu-1 reboot 0"]
    assert (repairs.shown().endswith(" none"), repairs.state(NODE), repairs.alerts()) == (
        True,
        "in_service",
        {},
    )


@pytest.mark.parametrize("by_command", [False, True])
def test_after_slurms_own_reboot_a_node_whose_gpu_stays_away_remains_out(repairs, slurm, by_command):
    if by_command:
        repairs.script("remedy", 'exec scontrol reboot nextstate=DOWN "$REPAIR_NODE"')
    assert "may drain, reboot and resume nodes" in said(doctor("slurm", "--for", "repair"), "slurm")
    repairs.break_gpu(NODE)
    repairs.apply()
    wait_for(lambda: "reboot issued" in repairs.shown(), repairs.shown)
    repairs.apply_after(1)
    assert repairs.state(NODE) == "in_repair" or by_command
    repairs.reboot(NODE, mends=False)
    wait_for(
        lambda: slurm.reboot("gpu-1") or "reboot complete" in repairs.shown(), repairs.shown, every_s=0.3
    )
    repairs.apply()
    assert (repairs.apply_after(14), repairs.steps()[:-1]) == (
        ["kept_out"],
        [*TAKES, *HANDS_OVER, "checking"],
    )
    assert repairs.shown().startswith("drained warpvane/repair ")
    assert (repairs.state(NODE), repairs.alerts().keys()) == ("failed", {"Xid 79", "taken out", "kept out"})
    assert "`scontrol update NodeName=gpu-1 State=RESUME`" in repairs.alerts()["kept out"].action


def test_a_node_that_a_person_drained_is_left_so(repairs):
    repairs.script("remedy")
    repairs.break_gpu(NODE)
    repairs.update("State=DRAIN Reason='new fans'")
    assert (repairs.apply(), repairs.spared()) == ([], {NODE: 'it is IDLE+DRAIN ("new fans"), and stays so'})
    repairs.update("State=RESUME")
    wait_for(lambda: repairs.shown() == "idle none", repairs.shown)
    assert repairs.apply() == TAKES + HANDS_OVER
    repairs.update("State=DRAIN Reason='ticket 7'")
    assert repairs.apply() == ["released"]
    repairs.wait_for_end("remedy")
    repairs.reboot(NODE)
    assert (repairs.apply_after(10), repairs.shown()) == ([], "drained ticket 7")


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ("status", "It failed its diagnostic: the command diagnostic.sh exited with 3"),
        ("fault", "It had a fault during its check"),
        ("lost folder", "Its diagnostic, by the command diagnostic.sh, hadn't ended after 2 min"),
    ],
)
def test_a_node_that_fails_its_diagnostic_is_kept_out(repairs, trouble, why):
    repairs.script("remedy", "exit")
    repairs.script("diagnostic")
    repairs.break_gpu(NODE, code=95)
    repairs.apply()
    repairs.wait_for_end("remedy")
    repairs.apply()
    assert (repairs.apply_after(3), repairs.apply_after(6)) == (
        ["clean"],
        ["starting_diagnostic", "diagnosing"],
    )
    repairs.finish("diagnostic", 3 * (trouble == "status"))
    if trouble == "fault":
        repairs.xid(NODE, 48, gpu=2)
    if trouble == "lost folder":
        shutil.rmtree(Path("state"))
        repairs.configure(diagnostic_s=120)
    repairs.apply()
    repairs.apply_after(3)
    assert why in repairs.alerts()["kept out"].summary
    assert (len(repairs.runs("diagnostic")), repairs.shown()[:7]) == (1, "drained")
