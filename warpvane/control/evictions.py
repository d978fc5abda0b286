"""The Eviction API, which honours disruption budgets, asked for one pod by its UID."""

from collectors.cluster.api import CONFLICT, NOT_FOUND, Api, ApiError


def send_eviction(api: Api, namespace: str, name: str, uid: str, dry_run: bool = False) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace},
        "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] * dry_run},
    }
    api.send("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)


def evict_unless_gone(api: Api, namespace: str, name: str, uid: str, dry_run: bool = False) -> None:
    """A gang's controller may delete or replace its other pods as soon as the first has gone."""
    try:
        send_eviction(api, namespace, name, uid, dry_run)
    except ApiError as error:
        if not (error.status == NOT_FOUND or (error.status == CONFLICT and "UID" in str(error))):
            raise
