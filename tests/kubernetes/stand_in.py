"""What cannot run here: Kubeflow's training operator (by the rules of its 1.9), and the kubelets.

A pod's command is a local process. Paths and names of the container are mapped to local ones.
"""

import copy
import signal

JOB_LABEL = "training.kubeflow.org/job-name"


class Operator:
    def __init__(self, api, namespace, port):
        self._api, self._namespace, self._port = api, namespace, port
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self.outcome = None

    def reconcile(self, job, pods):
        by_name = {pod["metadata"]["name"]: pod for pod in pods}
        specs = job["spec"]["pytorchReplicaSpecs"]
        for kind, spec in specs.items():
            for index in range(spec["replicas"]):
                name = f"{job['metadata']['name']}-{kind.lower()}-{index}"
                if self.outcome:
                    return
                if name in by_name:  # Even one that is terminating blocks its successor.
                    self._judge(
                        by_name[name], spec, decides=kind == "Master" or "Master" not in specs
                    )
                else:
                    self._api.create(self._pod(job, kind, index, name), self._namespace)

    def _judge(self, pod, spec, *, decides):
        phase = pod["status"]["phase"]
        if phase == "Succeeded" and decides:
            self.outcome = "Succeeded"
        elif phase == "Failed":
            code = pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
            if spec["restartPolicy"] == "ExitCode" and code < 128:
                self.outcome = "Failed"
            else:
                preconditions = {"preconditions": {"uid": pod["metadata"]["uid"]}}
                self._api.request(
                    "DELETE", f"{self._pods}/{pod['metadata']['name']}", preconditions
                )

    def _pod(self, job, kind, index, name):
        pod = copy.deepcopy(job["spec"]["pytorchReplicaSpecs"][kind]["template"])
        owner = {key: job[key] for key in ("apiVersion", "kind")}
        owner |= {key: job["metadata"][key] for key in ("name", "uid")}
        pod["metadata"] = pod.get("metadata", {}) | {
            "name": name,
            "labels": {JOB_LABEL: job["metadata"]["name"]},
            "ownerReferences": [owner],
        }
        pod["spec"]["restartPolicy"] = "Never"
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


class Kubelets:
    def __init__(self, api, namespace, cluster, names):
        self._api, self._namespace, self._cluster, self._names = api, namespace, cluster, names
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self.containers = {}  # by the pod's UID, each with the pod's name and node
        self.run_command = cluster.fork
        self.dead = set()  # nodes
        self._told_to_stop = set()

    def reconcile(self, pods):
        by_uid = {pod["metadata"]["uid"]: pod for pod in pods}
        for uid, pod in by_uid.items():
            node = pod["spec"].get("nodeName")
            is_due = node and node not in self.dead and uid not in self.containers
            if is_due and not self._is_address_taken(pod["metadata"]["name"]):
                self.containers[uid] = self._start(pod, node)
        for uid, container in self.containers.items():
            if container.node not in self.dead:
                self._tend(uid, container, by_uid.get(uid))

    def _is_address_taken(self, name):
        """Pods share one address here. A master would join its predecessor's etcd as that ends."""
        return name.endswith("-master-0") and any(
            container.pod == name and container.is_running for container in self.containers.values()
        )

    def _tend(self, uid, container, pod):
        is_deleted = pod is None or "deletionTimestamp" in pod["metadata"]
        if container.is_running:
            if is_deleted and uid not in self._told_to_stop:
                self._told_to_stop.add(uid)
                container.signal(signal.SIGTERM)
        elif pod and is_deleted:
            body = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            self._api.request("DELETE", f"{self._pods}/{container.pod}", body)
        elif pod and pod["status"]["phase"] == "Pending":
            code = container.child.poll()
            state = {"terminated": {"exitCode": code if code >= 0 else 128 - code}}
            statuses = [{"name": "pytorch", "state": state}]
            status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": statuses}
            body = {
                "metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]},
                "status": status,
            }
            self._api.request("PATCH", f"{self._pods}/{container.pod}/status", body)

    def _start(self, pod, node):
        name, spec, folder = pod["metadata"]["name"], pod["spec"], self._cluster.folder
        [container] = spec["containers"]
        names = dict(self._names)
        for volume in spec["volumes"]:
            [mount] = (m for m in container["volumeMounts"] if m["name"] == volume["name"])
            if "configMap" in volume or "hostPath" in volume:
                (folder / volume["name"]).mkdir(exist_ok=True)
                names[mount["mountPath"]] = str(folder / volume["name"])
            if "configMap" in volume:
                path = (
                    f"/api/v1/namespaces/{self._namespace}/configmaps/{volume['configMap']['name']}"
                )
                for file, text in self._api.request("GET", path)["data"].items():
                    self._cluster.write(f"{volume['name']}/{file}", text)

        def local(text):
            for inside, outside in names.items():
                text = text.replace(inside, outside)
            return text

        fields = {
            "spec.nodeName": node,
            "metadata.name": name,
            "metadata.namespace": self._namespace,
        }
        env = {
            entry["name"]: local(entry["value"])
            if "value" in entry
            else fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            for entry in container["env"]
        }
        account = (
            f"/api/v1/namespaces/{self._namespace}/serviceaccounts/{spec['serviceAccountName']}"
        )
        token = self._api.request("POST", f"{account}/token", {"spec": {}})["status"]["token"]
        # In place of the files that a kubelet mounts, and of the pod's own host name and address.
        env |= {
            "KUBECONFIG": self._api.kubeconfig(folder / f"{pod['metadata']['uid']}.json", token)
        }
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAMESPACE": self._namespace}
        env |= {
            "HOSTNAME": name,
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PET_NODE_NAME": "",
            "ON_NODE": node,
        }
        started = self.run_command(*map(local, container["command"]), node=node, env=env)
        started.pod = name
        return started
