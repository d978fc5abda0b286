"""Where a pod's user is found."""

import pytest

from collectors.cluster.owners import Owners
from collectors.settings import KubernetesSettings

HUB, CREATOR = "hub.jupyter.org/username", "notebooks.kubeflow.org/creator"
NOTEBOOK = {"apiVersion": "kubeflow.org/v1", "kind": "Notebook", "name": "nb", "uid": "n", "controller": True}


class Objects:
    def metadata(self, path):
        if path.endswith("/notebooks/nb"):
            return {"uid": "n", "annotations": {CREATOR: "grace@example.com"}}
        return {"labels": {"user": "namespaces-own"}}


@pytest.mark.parametrize(
    ("metadata", "user"),
    [
        ({"labels": {"user": "ada"}, "annotations": {HUB: "other"}}, "ada"),
        ({"annotations": {"user": "ada@example.com"}}, "ada@example.com"),
        ({"labels": {HUB: "ada-2el"}, "annotations": {HUB: "ada.l"}}, "ada.l"),
        ({"labels": {HUB: "ada"}}, "ada"),
        ({"ownerReferences": [NOTEBOOK]}, "grace@example.com"),
        ({"annotations": {"user": "a\x1bb"}}, "a\ufffdb"),
        ({}, "namespaces-own"),
    ],
)
def test_the_nearest_object_that_names_a_user_wins(metadata, user):
    pod = {"name": "p", "namespace": "ml", "uid": "u"} | metadata
    assert Owners(Objects(), KubernetesSettings()).ownership(pod).user == user
