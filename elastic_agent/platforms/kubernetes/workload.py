"""The kinds of job whose pods we know how to move."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    group: str
    version: str
    plural: str
    label: str  # the pod label that holds the job's name


PYTORCH_JOB = Kind(
    "PyTorchJob", "kubeflow.org", "v1", "pytorchjobs", "training.kubeflow.org/job-name"
)
# A TrainJob runs as a JobSet of the same name.
JOB_SET = Kind("JobSet", "jobset.x-k8s.io", "v1alpha2", "jobsets", "jobset.sigs.k8s.io/jobset-name")
JOB = Kind("Job", "batch", "v1", "jobs", "batch.kubernetes.io/job-name")


@dataclass(frozen=True)
class Workload:
    kind: Kind
    name: str
    uid: str | None = None  # if the pod may read it

    def __str__(self) -> str:
        return f"the {self.kind.name} {self.name}"

    @property
    def as_owner(self) -> dict[str, str | None]:
        """An entry for `ownerReferences`, so that an object is deleted along with this job."""
        version = f"{self.kind.group}/{self.kind.version}"
        return {"apiVersion": version, "kind": self.kind.name, "name": self.name, "uid": self.uid}

    @property
    def selector(self) -> str:
        return f"{self.kind.label}={self.name}"
