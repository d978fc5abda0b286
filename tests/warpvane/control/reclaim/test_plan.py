"""What `reclaim` plans, and what it refuses to, with pods that a real scheduler has turned away."""

from decimal import Decimal

from tests.support.commands import run_json
from tests.support.reclaim_cluster import HIGH, LOW

NO_ROOM = "the work that may be taken wouldn't free enough GPUs, CPUs and memory on a node that it may use"
TOO_SMALL = "no healthy node that it may use is large enough"
TAINT = {"key": "reserved", "value": "yes", "effect": "NoSchedule"}


def required(kind, terms):
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}


def among(name):
    return {"nodeSelectorTerms": [{"matchExpressions": [{"key": "for", "operator": "In", "values": [name]}]}]}


def case(reclaim_cluster, name, wants=None, node=None, **victim):
    """A node of its own, with an idle pod and one that waits for it."""
    reclaim_cluster.node(name, **{"labels": {"for": name}} | (node or {}))
    reclaim_cluster.run(name, name, **victim)
    reclaim_cluster.wait(f"for-{name}", nodeSelector={"for": name}, **wants or {})


def test_nothing_is_taken_for_work_that_would_not_fit_anyway(reclaim_cluster):
    reclaim_cluster.set(pods_per_hour=100)
    case(reclaim_cluster, "cpus", {"cpu": 40})
    reclaim_cluster.run("hog", "cpus", gpus=0, cpu=40)
    case(reclaim_cluster, "tainted", node={"taints": [TAINT]})
    case(reclaim_cluster, "tolerated", {"tolerations": [TAINT]}, {"taints": [TAINT]})
    case(reclaim_cluster, "cordoned", node={"unschedulable": True})
    case(reclaim_cluster, "sick")
    case(reclaim_cluster, "elsewhere", required("nodeAffinity", among("nowhere")))
    case(reclaim_cluster, "gated", {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]})
    listening = {
        "containers": [{"name": "web", "image": "web", "ports": [{"containerPort": 1, "hostPort": 80}]}]
    }
    reclaim_cluster.node("port", labels={"for": "port"})
    reclaim_cluster.run("port", "port")
    reclaim_cluster.run("web", "port", **listening)
    spec = reclaim_cluster.spec(1, HIGH, nodeSelector={"for": "port"})
    reclaim_cluster.wait(
        "for-port", nodeSelector={"for": "port"}, containers=[*spec["containers"], *listening["containers"]]
    )
    case(reclaim_cluster, "equal", priority=HIGH)
    apart = [{"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "kubernetes.io/hostname"}]
    case(reclaim_cluster, "aloof", required("podAntiAffinity", apart))
    reclaim_cluster.run("db", "aloof", gpus=0, labels={"app": "db"})
    case(reclaim_cluster, "clingy", required("podAffinity", apart))
    for name, zone in {"far": "nowhere", "near": "near"}.items():
        size = {"storage": "1Gi"}
        volume = {"accessModes": ["ReadWriteOnce"], "capacity": size, "local": {"path": "/data"}}
        volume["nodeAffinity"] = {"required": among(zone)}
        reclaim_cluster.kube.create_cluster_wide("v1", "PersistentVolume", {"name": name}, spec=volume)
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": name}
        reclaim_cluster.kube.create("v1", "PersistentVolumeClaim", name, claim)
    for name in ("far", "near", "unbound"):
        case(
            reclaim_cluster,
            name,
            {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]},
        )
    for half in "ab":
        reclaim_cluster.node(half, 2, {"for": "halves"})
        reclaim_cluster.run(f"idle-{half}", half)
        reclaim_cluster.run(f"busy-{half}", half, load=80)
    reclaim_cluster.wait("for-halves", gpus=2, nodeSelector={"for": "halves"})
    reclaim_cluster.pass_minutes(32)
    reclaim_cluster.xid("sick", 79)
    reclaim_cluster.pass_minutes(1)

    taken, why = reclaim_cluster.plan()
    assert taken == {"for-tolerated": ["tolerated"], "for-near": ["near"]}
    assert {name.removeprefix("for-"): text for name, text in why.items() if name.startswith("for-")} == {
        **dict.fromkeys(("cpus", "aloof", "port", "halves"), NO_ROOM),
        **dict.fromkeys(("tainted", "cordoned", "sick", "elsewhere", "far"), TOO_SMALL),
        "gated": "the gate kueue.x-k8s.io/admission holds it back, not a lack of GPUs",
        "equal": "the idle or underused work in its way has no lower priority",
        "clingy": "it has pod affinity or a spread constraint, so where it fits is unknown",
        "unbound": "it has a volume claim that isn't bound yet",
    }
    reclaim_cluster.set(waited_s=3600)
    assert reclaim_cluster.plan()[1]["for-near"].endswith("min of 1 h")
    reclaim_cluster.set(waited_s=0)
    reclaim_cluster.cluster.patch(
        reclaim_cluster.kube.namespace, metadata={"labels": {"warpvane/reclaim": None}}
    )
    taken, why = reclaim_cluster.plan()
    assert (taken, why["near"]) == ({}, f"namespace {reclaim_cluster.kube.name} has not opted in")


def test_nothing_is_taken_for_work_that_could_not_mount_its_volumes(reclaim_cluster):
    def mounting(name, mode=None):
        if mode:
            size = {"storage": "1Gi"}
            volume = {"accessModes": [mode], "capacity": size, "nfs": {"server": "files", "path": "/data"}}
            reclaim_cluster.kube.create_cluster_wide("v1", "PersistentVolume", {"name": name}, spec=volume)
            claim = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": name}
            reclaim_cluster.kube.create("v1", "PersistentVolumeClaim", name, claim)
        return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}

    reclaim_cluster.node("other", labels={"for": "other"})
    for name, mode, holders_node in [
        ("alone", "ReadWriteOncePod", "alone"),
        ("unheld", "ReadWriteOncePod", None),
        ("away", "ReadWriteOnce", "other"),
        ("beside", "ReadWriteOnce", "beside"),
        ("many", "ReadWriteMany", "other"),
    ]:
        case(reclaim_cluster, name, mounting(name, mode))
        if holders_node:
            reclaim_cluster.run(f"holds-{name}", holders_node, gpus=0, **mounting(name))
    gang = {"scheduling.x-k8s.io/pod-group": "mpi"}
    case(reclaim_cluster, "gang", {"labels": gang})
    reclaim_cluster.wait("launcher", gpus=0, labels=gang, **mounting("missing"))
    reclaim_cluster.pass_minutes(32)

    taken, why = reclaim_cluster.plan()
    assert taken == {f"for-{name}": [name] for name in ("unheld", "beside", "many")}
    assert why["for-alone"] == "its volume claim alone is for one pod at a time, and holds-alone has it"
    assert why["for-away"] == TOO_SMALL
    assert [text for name, text in why.items() if "for-gang" in name] == [
        "it has a volume claim that isn't bound yet"
    ]


def test_only_work_that_is_known_to_be_unused_and_unprotected_is_taken(reclaim_cluster, write):
    exemption = '[[detection.exemptions]]\nworkload = "demo"\nuntil = 2199-01-01\n'
    write(f"[prices.usd_per_hour]\nH100 = 4\n{exemption}", "warpvane.toml")
    case(reclaim_cluster, "slow", load=10)
    case(reclaim_cluster, "pausing", load=90)
    case(reclaim_cluster, "unmeasured", load=None)
    case(reclaim_cluster, "demo")
    case(reclaim_cluster, "serving", labels={"warpvane/class": "inference"})
    case(reclaim_cluster, "pinned", annotations={"karpenter.sh/do-not-disrupt": "true"})
    case(reclaim_cluster, "restarted")
    case(reclaim_cluster, "excused")
    for name, load in {"quiet": 0, "shared": 8}.items():
        reclaim_cluster.node(name, labels={"for": name}, sharers=2)
        reclaim_cluster.run(name, name)
        reclaim_cluster.run(f"beside-{name}", name, load=load, priority=HIGH)
        reclaim_cluster.wait(f"for-{name}", nodeSelector={"for": name})
    reclaim_cluster.pass_minutes(30)
    reclaim_cluster.load["pausing"] = 0
    started = {"running": {"startedAt": f"{reclaim_cluster.fleet.now:%Y-%m-%dT%H:%M:%SZ}"}}
    reclaim_cluster.kube.report("restarted", containerStatuses=[{"name": "main", "state": started}])
    reclaim_cluster.pass_minutes(15)
    (idle,) = (
        each
        for each in run_json("incidents", "--kind", "idle_holding")["incidents"]
        if each["workload"] == "excused"
    )
    run_json("incidents", "false-positive", idle["id"], "--by", "ann")

    taken, why = reclaim_cluster.plan()
    assert taken == {"for-slow": ["slow"], "for-quiet": ["quiet"]}
    assert why.pop("excused").startswith("ann called the same trouble not a problem (lesson 1")
    assert {name: text for name, text in why.items() if not name.startswith(("for-", "beside-"))} == {
        **dict.fromkeys(("pausing", "restarted"), "it isn't known to have been idle or underused for 30 min"),
        "unmeasured": "its GPU's readings are stale",
        "demo": "it is exempt until 2199-01-01 23:59 UTC",
        "serving": "it serves requests, and reclaim.inference is off",
        "pinned": "it has the annotation karpenter.sh/do-not-disrupt",
        "shared": "it shares a GPU that isn't idle, so its own use is unknown",
    }
    # Nine tenths of a GPU, and half of one.
    figures = [(e["frees_gpus"], Decimal(str(e["saves_per_hour"]))) for e in run_json("reclaim")["evictions"]]
    assert sorted(figures) == [(0.5, Decimal("2.00")), (1, Decimal("3.60"))]


def test_a_gang_goes_whole_or_not_at_all(reclaim_cluster):
    for name in ("whole", "working", "exempt", "budgeted"):
        gang = {"jobset.sigs.k8s.io/jobset-name": name}
        case(reclaim_cluster, name, labels=gang)
        reclaim_cluster.node(f"{name}-2")
        mark = {"warpvane/reclaim": "exempt"} if name == "exempt" else {}
        reclaim_cluster.run(
            f"{name}-2", f"{name}-2", load=90 * (name == "working"), labels=gang, annotations=mark
        )
    # It could have the gang's other GPU, but only if a plan that isn't its own were carried out.
    reclaim_cluster.wait("next", priority=HIGH - 1, nodeSelector={"kubernetes.io/hostname": "whole-2"})
    reclaim_cluster.run("launcher", "whole", gpus=0, labels={"jobset.sigs.k8s.io/jobset-name": "whole"})
    reclaim_cluster.budget("one", {"jobset.sigs.k8s.io/jobset-name": "budgeted"}, allows=1)
    reclaim_cluster.pass_minutes(33)

    taken, why = reclaim_cluster.plan()
    assert why["next"] == NO_ROOM
    assert taken == {"for-whole": ["launcher", "whole", "whole-2"]}
    assert why["working"] == "pod working-2: it is at work, at 90% utilisation"
    assert why["exempt"] == "pod exempt-2: it is marked exempt with warpvane/reclaim"
    assert why["budgeted"] == "disruption budget one allows 1 of the 2 evictions that it would take"
    # Only one of the two freed GPUs is put to work.
    (eviction,) = run_json("reclaim")["evictions"]
    assert (eviction["frees_gpus"], eviction["saves_per_hour"]) == (2, 6.88)
    reclaim_cluster.set(pods_per_hour=2)
    assert (
        reclaim_cluster.plan()[1]["for-whole"] == "it needs 3 evictions, and reclaim.pods_per_hour leaves 2"
    )


def test_the_least_is_taken_and_nothing_twice(reclaim_cluster):
    reclaim_cluster.node("n1", 8, {"for": "big"})
    for name, gpus, load in ("one", 1, 0), ("three", 3, 0), ("two", 2, 0), ("slow", 2, 10):
        reclaim_cluster.run(name, "n1", gpus, load)
    reclaim_cluster.wait("first", gpus=2, priority=HIGH + 1, nodeSelector={"for": "big"})
    reclaim_cluster.wait("second", gpus=4, nodeSelector={"for": "big"})
    reclaim_cluster.wait("third", gpus=3, priority=LOW + 1, nodeSelector={"for": "big"})
    for pair in ("ok", "budgeted"):
        for rank in "12":
            reclaim_cluster.node(f"{pair}-{rank}", labels={"for": pair})
            reclaim_cluster.run(f"{pair}-{rank}", f"{pair}-{rank}", labels={"app": pair})
        for rank in "12":
            reclaim_cluster.wait(
                f"for-{pair}-{rank}", labels={"volcano.sh/job-name": pair}, nodeSelector={"for": pair}
            )
    reclaim_cluster.budget("one", {"app": "budgeted"}, allows=1)
    reclaim_cluster.pass_minutes(45)

    taken, why = reclaim_cluster.plan()
    assert taken == {"first": ["two"], "second": ["one", "three"], "for-ok-1": ["ok-1", "ok-2"]}
    assert why == {"third": NO_ROOM, "for-budgeted-1": NO_ROOM}

    # What was warned of, and then what was evicted, counts against the hour's cap.
    reclaim_cluster.set(pods_per_hour=1)
    assert reclaim_cluster.apply() == ["warned", "told"]
    assert reclaim_cluster.plan()[1]["for-ok-1"] == "reclaim.pods_per_hour, 1, is used up"
    reclaim_cluster.pass_minutes(17)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["evicting", "evicted"], ["two"])
    assert reclaim_cluster.plan()[1]["for-ok-1"] == "reclaim.pods_per_hour, 1, is used up"
