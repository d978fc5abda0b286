"""Where a Kubernetes object names the person whose work it is."""

from collections.abc import Callable, Mapping

from schemas.text import clean_name

# JupyterHub's annotation has the name as it is, and its label has it escaped.
_JUPYTERHUB_USER, _KUBEFLOW_CREATOR = "hub.jupyter.org/username", "notebooks.kubeflow.org/creator"


def user_in(
    labels: Mapping[str, str], annotations: Mapping[str, str], own: str, spell: Callable[[str], str] = str
) -> str:
    """`own` is the operator's label for it. `spell` gives a key as the source has rewritten it."""
    # A label can't hold an e-mail address, so an annotation of the same name counts too.
    places = (
        (labels, own),
        *((annotations, key) for key in (own, _JUPYTERHUB_USER, _KUBEFLOW_CREATOR)),
        (labels, _JUPYTERHUB_USER),
    )
    return clean_name(next(filter(None, (where.get(spell(key)) for where, key in places)), ""))
