"""Keeps `--apply` to its own Kubernetes account."""

from collectors.cluster.api import Api
from schemas.errors import UserError


def check_account(api: Api, wanted: str, command: str) -> None:
    """With an administrator's credentials, nothing but this code would limit what it does."""
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    answer = api.send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
    if (name := answer["status"]["userInfo"].get("username")) != wanted:
        raise UserError(
            f"--apply runs only as {wanted}, and these credentials are those of {name};"
            f" see deploy/{command}.yaml, --kubeconfig and {command}.account"
        )
