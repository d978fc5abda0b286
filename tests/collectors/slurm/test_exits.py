"""How jobs end under a real controller, from `collect-cluster --slurm` to `warpvane why`."""

from tests.support.commands import run_json, service
from tests.support.database_check import play
from tests.support.runs import attempts_of, watchers_log
from tests.support.services import wait_for
from tests.support.slurm import slurm_cluster

PREEMPTION = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""
# It takes its time to stop, as a job that saves a checkpoint does.
SLOW_TO_STOP = 'trap "until [ -e stop ]; do sleep 0.1; done; exit 3" TERM; sleep 600 & wait'


def test_each_way_to_end(one_database, monkeypatch):
    with slurm_cluster(PREEMPTION) as slurm:
        output = slurm.folder / "cluster.jsonl"
        monkeypatch.setenv("PATH", slurm.path)
        monkeypatch.setenv("WARPVANE_SLURM_INTERVAL_S", "0.3")

        def until(is_running, *ids):
            def outcomes():
                found = attempts_of(watchers_log(output)) if output.exists() else ()
                return {each.run.removeprefix("slurm/"): each.outcome for each in found}

            def reached():
                now = outcomes()
                return all(id in now and (now[id] == "running") == is_running for id in ids)

            wait_for(reached, lambda: f"{ids} in {outcomes()}")

        def submit(name, options="", *script):
            ids[name] = slurm.submit(f"--job-name={name} --gres=gpu:1 {options}", *script)
            return ids[name]

        ids = {}
        with service(slurm.folder / "watcher.log", "collect-cluster", "--slurm", "--output", output):
            late = submit("late", "--nodelist=gpu-1 --time=5")
            cancelled = submit("cancelled", "--nodelist=gpu-1")
            again = submit("again", "--nodelist=gpu-1", "until [ -e fail ]; do sleep 0.1; done; exit 7")
            victims = submit("yields", "-w gpu-2", SLOW_TO_STOP), submit("victim", "-w gpu-2 --no-requeue")
            until(True, late, cancelled, again, *victims)
            slurm.paste(f"touch fail; scancel {cancelled}; scontrol update JobId={late} EndTime=now+1")
            crashed = submit("crashed", "--partition=urgent -w gpu-2 --gres=gpu:4", "kill -11 $$")
            until(False, *victims)
            slurm.paste("touch stop")
            until(False, crashed, cancelled, again)
            done = submit("done", "--nodes=2", "true")
            until(False, done)
            lost = submit("moved", "-w gpu-2"), submit("lost", "-w gpu-2 --no-requeue")
            until(True, *lost)
            slurm.paste("scontrol update NodeName=gpu-2 State=DOWN Reason=dead")
            until(False, *lost, late)
        play(one_database, watchers_log(output))

    told = {name: run_json("why", id, "--database", one_database.url) for name, id in ids.items()}
    last = {name: answer["runs"][-1] for name, answer in told.items()}
    assert {
        name: (o["outcome"], o["exit_reason"], o["exit_code"], o["cause"]) for name, o in last.items()
    } == {
        "late": ("failed", "TIMEOUT", None, "time_limit"),
        "cancelled": ("stopped", "CANCELLED", None, None),
        "again": ("failed", "REQUEUED", 7, "application"),
        "yields": ("failed", "PREEMPTED", None, "preemption"),
        "victim": ("failed", "PREEMPTED", None, "preemption"),
        "crashed": ("failed", "FAILED", 139, "application"),
        "done": ("succeeded", "COMPLETED", 0, None),
        "moved": ("failed", "NODE_FAIL", None, "hardware"),
        "lost": ("failed", "NODE_FAIL", None, "hardware"),
    }
    assert (last["crashed"]["signal"], last["done"]["nodes"]) == ("SIGSEGV", ["gpu-1", "gpu-2"])
    assert last["lost"]["blamed_nodes"] == last["moved"]["blamed_nodes"] == ["gpu-2"]
    assert [each["name"] for each in told["again"]["waiting"]] == [f"slurm/{again}"]
    assert run_json("why", "crashed", "--database", one_database.url)["runs"][0]["name"] == crashed
