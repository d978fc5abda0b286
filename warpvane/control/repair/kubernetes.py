"""Repairs' nodes and pods in Kubernetes."""

import math
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime

from collectors.cluster.api import NO_ANSWER, Api, ApiError, Json
from collectors.cluster.nodes import closing_taints, node_state, read_node
from collectors.cluster.objects import conditions_of
from schemas.text import listed
from sinks.clock import wall_clock
from sinks.database.repair_log import Repair
from stream_jobs.pipeline.fleet.node_status import advertised_gpus
from warpvane.control.cordoning import RECLAIM_SOURCE, REPAIR_SOURCE, cordoned_by, set_cordon
from warpvane.control.evictions import evict_unless_gone
from warpvane.control.live_objects import UNFINISHED, gpu_count, list_items
from warpvane.control.marks import (
    CORDONED_FOR,
    REPAIR_LABEL,
    belongs_to_node,
    exemption,
    node_protection,
    pod_protection,
)
from warpvane.control.notices import post_event
from warpvane.control.repair.scheduler import RefusedError, ScheduledNode, Work
from warpvane.settings.all import Settings

_AUTOPILOT_PREFIX = "gk3-"


class Kubernetes:
    def __init__(self, api: Api, settings: Settings) -> None:
        self.api, self._settings = api, settings
        # The Node objects, as last read.
        self.items: dict[str, Json] = {}

    def read_nodes(self) -> Mapping[str, ScheduledNode]:
        self.items = {each["metadata"]["name"]: each for each in list_items(self.api, "/api/v1/nodes")}
        return {name: self._read_node(item) for name, item in self.items.items()}

    def _read_node(self, item: Json) -> ScheduledNode:
        metadata, managers = item["metadata"], cordoned_by(item)
        gpu_node = read_node(item, self._settings.kubernetes.pool_label)
        offered = advertised_gpus(gpu_node) if gpu_node else 0
        is_ours = bool(managers) and managers <= {RECLAIM_SOURCE, REPAIR_SOURCE}
        is_ready = conditions_of(item).get("Ready", {}).get("status") == "True"
        # An uncordon doesn't undo a person's or a repairer's taint.
        taint = next((f"it has the taint {key}" for key in closing_taints(item)), "")
        protection = node_protection(metadata, REPAIR_LABEL)
        if metadata["name"].startswith(_AUTOPILOT_PREFIX) and not self._settings.repair.autopilot:
            protection = protection or "Autopilot recreates a cordoned node, and repair.autopilot is off"
        return ScheduledNode(
            name=metadata["name"],
            uid=metadata["uid"],
            joined_at=datetime.fromisoformat(metadata["creationTimestamp"]),
            boot_id=item.get("status", {}).get("nodeInfo", {}).get("bootID", ""),
            pools=(gpu_node.pool,) if gpu_node else (),
            closed_by="nobody" if node_state(item) != "cordoned" else "warpvane" if is_ours else "other",
            action_id=(metadata.get("annotations") or {}).get(CORDONED_FOR, ""),
            closed_how=f"cordoned by {listed(sorted(managers))}" if managers else "being removed or cordoned",
            unfitness=taint if is_ready else "it is not Ready",
            offered_gpus=offered if math.isfinite(offered) else None,
            protection=protection,
        )

    def identities(self) -> Collection[str]:
        return [each["metadata"]["uid"] for each in self.items.values()]

    def work_on(self, name: str) -> list[Work]:
        pods = list_items(self.api, "/api/v1/pods", f"spec.nodeName={name},{UNFINISHED}")
        return [_read_work(each) for each in pods if not belongs_to_node(each["metadata"])]

    def as_read(self, name: str) -> Json:
        """With this as its metadata, a patch fails if anybody has changed the node since it was read."""
        return {key: self.items[name]["metadata"][key] for key in ("uid", "resourceVersion")}

    def close(self, repair: Repair, dry_run: bool = False) -> None:
        name = repair.scheduler_name
        set_cordon(self.api, REPAIR_SOURCE, name, self.as_read(name), repair.id, dry_run)

    def keep_closed(self, repair: Repair) -> None:
        """A cordon outlasts a reboot."""

    def open(self, repair: Repair) -> None:
        set_cordon(self.api, REPAIR_SOURCE, repair.scheduler_name, self.as_read(repair.scheduler_name), None)

    def evict(self, repair: Repair, work: Work, dry_run: bool = False) -> None:
        namespace, _, name = work.name.partition("/")
        try:
            evict_unless_gone(self.api, namespace, name, work.id, dry_run)
        except ApiError as error:
            if error.status == NO_ANSWER:
                raise
            raise RefusedError(str(error).partition(": ")[2].rstrip(".")) from error

    def announce(self, repair: Repair, reason: str, text: str, work: Work | None = None) -> None:
        regarding = {"kind": "Node", "name": repair.scheduler_name, "uid": repair.node_uid}
        if work:
            namespace, _, name = work.name.partition("/")
            regarding = {"kind": "Pod", "namespace": namespace, "name": name, "uid": work.id}
        # The log and the alert have it too, and the namespace may be gone.
        with suppress(ApiError):
            post_event(self.api, REPAIR_SOURCE, repair.id, regarding, reason, text, wall_clock())

    def command_to_open(self, name: str) -> str:
        return f"kubectl uncordon {shlex.quote(name)}"


def _read_work(item: Json) -> Work:
    metadata, spec = item["metadata"], item["spec"]
    holds_gpus = bool(gpu_count(spec) or spec.get("resourceClaims"))
    has_controller = any(each.get("controller") for each in metadata.get("ownerReferences") or ())
    leaves_at = metadata.get("deletionTimestamp")
    return Work(
        id=metadata["uid"],
        name=f"{metadata['namespace']}/{metadata['name']}",
        run="",
        holds_gpus=holds_gpus,
        may_finish=holds_gpus or not has_controller or spec.get("restartPolicy") != "Always",
        leaves_at=leaves_at and datetime.fromisoformat(leaves_at),
        protection=exemption(metadata, REPAIR_LABEL) or pod_protection(metadata),
    )
