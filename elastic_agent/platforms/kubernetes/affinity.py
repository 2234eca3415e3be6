"""Keeps a PyTorchJob's pods off nodes by adding to the user's own node affinity. No I/O."""

from collections.abc import Collection

from elastic_agent.platforms.kubernetes.api import Json

# Lists the nodes that we added. It is on the template, and so on each pod made from it.
ANNOTATION = "torchrun-resilient/shunned-nodes"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def avoided_by(template_or_pod: Json) -> set[str]:
    annotations = (template_or_pod.get("metadata") or {}).get("annotations") or {}
    return set(filter(None, annotations.get(ANNOTATION, "").split(",")))


def patch_for(job: Json, nodes: Collection[str]) -> Json | None:
    """Return a merge patch that avoids exactly `nodes`. It fails if the job changes meanwhile."""
    replicas = {
        kind: {"template": _template_patch(replica["template"], nodes)}
        for kind, replica in job["spec"]["pytorchReplicaSpecs"].items()
        if avoided_by(replica["template"]) != set(nodes)
    }
    version = {"resourceVersion": job["metadata"]["resourceVersion"]}
    return {"metadata": version, "spec": {"pytorchReplicaSpecs": replicas}} if replicas else None


def _template_patch(template: Json, nodes: Collection[str]) -> Json:
    affinity = (template["spec"].get("affinity") or {}).get("nodeAffinity") or {}
    terms = (affinity.get(_REQUIRED) or {}).get("nodeSelectorTerms") or []
    theirs = [_without(term, avoided_by(template)) for term in terms]
    # Selector terms are ORed, so each needs all our requirements. An empty term matches no node.
    ours = [_requirement(node) for node in sorted(nodes)]
    terms = [
        term | {"matchFields": fields} if (fields := term.get("matchFields", []) + ours) else term
        for term in [term for term in theirs if term] or [{}]
    ]
    required = {"nodeSelectorTerms": terms} if any(terms) else None
    return {
        "metadata": {"annotations": {ANNOTATION: ",".join(sorted(nodes)) or None}},
        "spec": {"affinity": {"nodeAffinity": {_REQUIRED: required}}},
    }


def _without(term: Json, nodes: Collection[str]) -> Json:
    fields = list(term.get("matchFields") or ())
    for ours in map(_requirement, nodes):
        if ours in fields:
            fields.remove(ours)  # Remove only one, since the user may have written the same.
    return {key: value for key, value in (term | {"matchFields": fields}).items() if value}


def _requirement(node: str) -> Json:
    # In matchFields, Kubernetes allows only one value for each requirement.
    return {"key": "metadata.name", "operator": "NotIn", "values": [node]}
