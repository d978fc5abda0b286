"""Which clusters may be acted on, and how often."""

from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

from schemas.kafka import check_cluster_name


class ActionCluster(Struct, frozen=True):
    """Nothing is left to a default, since the current context is whichever cluster was used last."""

    name: str
    kubeconfig: str = ""
    # Also goes into the commands that the page shows.
    context: str = ""
    in_cluster: bool = False

    def __post_init__(self) -> None:
        check_cluster_name(self.name)
        if self.in_cluster and self.kubeconfig:
            raise ValueError(f"cluster {self.name} has both in_cluster and a kubeconfig")

    @property
    def has_credentials(self) -> bool:
        return self.in_cluster or bool(self.kubeconfig)


class ActionSettings(Struct, frozen=True):
    enabled: bool = False
    """Whether actions are on, for the clusters that have credentials."""
    clusters: tuple[ActionCluster, ...] = ()
    """Each cluster's `name`, and either `in_cluster` or a `kubeconfig` with its `context`."""
    changes_per_hour: Annotated[int, Meta(ge=0, le=10_000)] = 30
    """The most changes that one person may make in any hour."""
    reads_per_hour: Annotated[int, Meta(ge=0, le=10_000)] = 600
    """The same for reading events and logs."""
    timeout_s: Annotated[int, Meta(ge=1, le=60)] = 15
    """How long the API server may take to answer a request."""

    def __post_init__(self) -> None:
        names = Counter(each.name for each in self.clusters)
        for each in self.clusters:
            if names[each.name] > 1:
                raise ValueError(f"cluster {each.name} is listed twice")
            if each.kubeconfig and not each.context:
                raise ValueError(f"cluster {each.name} needs a context with its kubeconfig")
        if sum(each.in_cluster for each in self.clusters) > 1:
            raise ValueError("only one cluster can be in_cluster")
        if self.enabled and not any(each.has_credentials for each in self.clusters):
            raise ValueError("enabled needs a [[actions.clusters]] with a kubeconfig or in_cluster")

    def of(self, cluster: str) -> ActionCluster | None:
        return next((each for each in self.clusters if each.name == cluster), None)

    def is_on(self, cluster: str) -> bool:
        return self.enabled and bool((own := self.of(cluster)) and own.has_credentials)
