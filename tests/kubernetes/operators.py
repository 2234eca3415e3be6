"""The controllers that cannot run here: Kubeflow's operator 1.9, its Trainer, and JobSet's."""

import copy
import time

from tests.kubernetes.control_plane import path_of

JOB_LABEL = "training.kubeflow.org/job-name"
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
NO_EXIT_CODE = 0xBEEF


def owned_by(job):
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {"controller": True}
    return [owner | {key: job["metadata"][key] for key in ("name", "uid")}]


class Operator:
    """Of PyTorchJobs."""

    def __init__(self, api, namespace, port):
        self._api, self._namespace, self._port = api, namespace, port
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self.outcome = None

    def reconcile(self, job, pods):
        by_name = {pod["metadata"]["name"]: pod for pod in pods}
        specs = job["spec"]["pytorchReplicaSpecs"]
        is_suspended = job["spec"].get("runPolicy", {}).get("suspend")
        for kind, spec in specs.items():
            for index in range(spec["replicas"]):
                name = f"{job['metadata']['name']}-{kind.lower()}-{index}"
                pod = by_name.get(name)
                if self.outcome:
                    return
                if pod and is_suspended:
                    self._delete(pod)
                elif pod:  # Even one that is terminating blocks its successor.
                    self._policy(job, pod, spec, decides=kind == "Master" or "Master" not in specs)
                elif not is_suspended:
                    self._api.create(self._pod(job, kind, index, name), self._namespace)

    def _policy(self, job, pod, spec, *, decides):
        phase, policy = pod["status"]["phase"], spec["restartPolicy"]
        ends = (s["state"].get("terminated") for s in pod["status"].get("containerStatuses", ()))
        code = next((end["exitCode"] for end in ends if end), NO_EXIT_CODE)
        if phase == "Succeeded" and decides:
            self.outcome = "Succeeded"
        elif phase == "Failed":
            if code != NO_EXIT_CODE:
                self._report_exit(job, pod, code)
            if policy == "Never" or (policy == "ExitCode" and code < 128):
                self.outcome = "Failed"
            else:
                self._delete(pod)

    def _report_exit(self, job, pod, code):
        [about] = owned_by(job)
        del about["controller"]
        event = {
            "metadata": {"generateName": "exit-"},
            "involvedObject": about | {"namespace": self._namespace},
            "reason": "ExitedWithCode",
            "message": f"Pod: {self._namespace}.{pod['metadata']['name']} exited with code {code}",
            "lastTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }
        self._api.create(event | {"apiVersion": "v1", "kind": "Event"}, self._namespace)

    def _delete(self, pod):
        if "deletionTimestamp" not in (metadata := pod["metadata"]):
            preconditions = {"preconditions": {"uid": metadata["uid"]}}
            self._api.request("DELETE", f"{self._pods}/{metadata['name']}", preconditions)

    def _pod(self, job, kind, index, name):
        specs = job["spec"]["pytorchReplicaSpecs"]
        pod, policy = copy.deepcopy(specs[kind]["template"]), specs[kind]["restartPolicy"]
        pod["metadata"] = pod.get("metadata", {}) | {
            "name": name,
            "labels": {JOB_LABEL: job["metadata"]["name"]},
            "ownerReferences": owned_by(job),
        }
        pod["spec"]["restartPolicy"] = "Never" if policy == "ExitCode" else policy
        if kind == "Worker" and "Master" in specs:
            wait = ["nslookup", f"{job['metadata']['name']}-master-0"]
            pod["spec"]["initContainers"] = [
                {"name": "init-pytorch", "image": "a", "command": wait}
            ]
        env = pod["spec"]["containers"][0].setdefault("env", [])
        env += [{"name": k, "value": str(v)} for k, v in self._variables(job, kind, index).items()]
        return pod | {"apiVersion": "v1", "kind": "Pod"}

    def _variables(self, job, kind, index):
        spec, name = job["spec"], job["metadata"]["name"]
        total = sum(replica["replicas"] for replica in spec["pytorchReplicaSpecs"].values())
        env = {
            "PYTHONUNBUFFERED": 1,
            "PET_NPROC_PER_NODE": spec["nprocPerNode"],
            "PET_NNODES": total,
        }
        if "Master" in spec["pytorchReplicaSpecs"]:
            rank = index + (kind == "Worker")
            env |= {
                "RANK": rank,
                "PET_NODE_RANK": rank,
                "WORLD_SIZE": total * int(spec["nprocPerNode"]),
            }
            for prefix in ("", "PET_"):
                env |= {
                    f"{prefix}MASTER_ADDR": f"{name}-master-0",
                    f"{prefix}MASTER_PORT": self._port,
                }
        if elastic := spec.get("elasticPolicy"):
            env["PET_NNODES"] = f"{elastic['minReplicas']}:{elastic['maxReplicas']}"
            env["PET_RDZV_BACKEND"] = elastic.get("rdzvBackend", "c10d")
            env["PET_RDZV_ENDPOINT"] = f"{name}-worker-0:{self._port}"
        return env


def job_set_for(runtime, train_job):
    """What Trainer makes of a TrainJob."""
    name, trainer = train_job["metadata"]["name"], train_job["spec"]["trainer"]
    spec = copy.deepcopy(runtime["spec"]["template"]["spec"])
    job = spec["replicatedJobs"][0]["template"]["spec"]
    job["parallelism"] = job["completions"] = trainer["numNodes"]
    values = {
        "PET_NNODES": trainer["numNodes"],
        "PET_NPROC_PER_NODE": trainer["numProcPerNode"],
        "PET_MASTER_ADDR": f"{name}-node-0-0.{name}",
        "PET_MASTER_PORT": 29500,
    }
    env = [{"name": key, "value": str(value)} for key, value in values.items()]
    env.append({"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}})
    [container] = job["template"]["spec"]["containers"]
    container |= {
        "command": trainer["command"],
        "resources": trainer["resourcesPerNode"],
        "env": env,
    }
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": name}}
    return head | {"spec": spec}


def reconcile_job_set(api, job_set):
    """Make its Jobs, and pass `suspend` on to them. The real Job controller does the rest."""
    metadata, suspend = job_set["metadata"], job_set["spec"].get("suspend", False)
    for jobs in job_set["spec"]["replicatedJobs"]:
        labels = {
            "jobset.sigs.k8s.io/jobset-name": metadata["name"],
            "jobset.sigs.k8s.io/jobset-uid": metadata["uid"],
            "jobset.sigs.k8s.io/replicatedjob-name": jobs["name"],
        }
        name = f"{metadata['name']}-{jobs['name']}-0"
        job = {"apiVersion": "batch/v1", "kind": "Job", "spec": jobs["template"]["spec"]}
        job["metadata"] = {"name": name, "labels": labels, "ownerReferences": owned_by(job_set)}
        job["spec"]["template"]["metadata"] = {"labels": labels}
        job["spec"]["template"]["spec"]["subdomain"] = metadata["name"]
        path = f"{path_of(job, metadata['namespace'])}/{name}"
        if (found := api.request("GET", path)) is None:
            api.create(job, metadata["namespace"])
        elif found["spec"]["suspend"] != suspend:
            api.request("PATCH", path, {"spec": {"suspend": suspend}})
