"""Stand-ins for the kubelets.

A pod's command is a local process. Paths and names of the container are mapped to local ones.
"""

import base64
import re
import signal


def host_name(pod):
    return pod["spec"].get("hostname", pod["metadata"]["name"])


class Kubelets:
    def __init__(self, api, namespace, cluster, names):
        self._api, self._namespace, self._cluster, self._names = api, namespace, cluster, names
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self.containers = []  # each with its pod's name, host name, UID and node
        self.run_command = cluster.fork
        self.dead = set()  # nodes
        self.refusing = set()  # nodes that fail the next pod at once, with no exit code
        self._told_to_stop = set()

    def kill_for_memory(self, *containers):
        """As on cgroup v2, where all of a container's processes go together."""
        for container in containers:
            container.signal_node(signal.SIGSTOP)
            container.reason = "OOMKilled"
        for container in containers:
            container.signal_node(signal.SIGKILL)

    def execute(self, container, *command):
        """As `kubectl exec`. Return the command's exit code and output."""
        process = self._cluster.fork(*command, node=f"in {container.pod}", env=container.env)
        code = process.wait()
        self._cluster.agents.remove(process)
        return code, process.output

    def reconcile(self, pods):
        by_uid = {pod["metadata"]["uid"]: pod for pod in pods}
        latest = {container.uid: container for container in self.containers}
        for uid, container in latest.items():
            pod = by_uid.get(uid)
            is_deleted = pod is None or "deletionTimestamp" in pod["metadata"]
            is_due = is_deleted and uid not in self._told_to_stop
            if is_due and container.node not in self.dead and container.is_running:
                self._told_to_stop.add(uid)
                container.signal(signal.SIGTERM)
        for uid, pod in by_uid.items():
            if pod["spec"].get("nodeName") not in (None, *self.dead):
                self._tend(pod, latest.get(uid), pods)

    def _tend(self, pod, container, pods):
        metadata, node, phase = pod["metadata"], pod["spec"]["nodeName"], pod["status"]["phase"]
        is_deleted = "deletionTimestamp" in metadata
        if phase in ("Failed", "Succeeded"):
            if metadata.get("deletionGracePeriodSeconds"):
                body = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
                self._api.request("DELETE", f"{self._pods}/{metadata['name']}", body)
        elif container is None and (is_deleted or node in self.refusing):
            self.refusing.discard(node)
            self._report(pod, "Failed")
        elif pod["spec"]["containers"][0]["command"][0] == "sleep":
            if phase == "Pending":
                self._report(pod, "Running")
        elif container is None:
            if self._is_initialized(pod, pods) and not self._is_address_taken(pod):
                self._run(pod)
        elif not container.is_running:
            code = container.child.poll()
            end = {"exitCode": code if code >= 0 else 128 - code, "reason": container.reason}
            if code and pod["spec"]["restartPolicy"] != "Never" and not is_deleted:
                self._run(pod, container.restarts + 1, lastState={"terminated": end})
            else:
                self._report(pod, "Failed" if code else "Succeeded", state={"terminated": end})

    def _is_initialized(self, pod, pods):
        """The operator's init container waits for the Master's name to resolve."""
        running = {host_name(other) for other in pods if other["status"]["phase"] == "Running"}
        return all(init["command"][1] in running for init in pod["spec"].get("initContainers", ()))

    def _is_address_taken(self, pod):
        """Pods share one address here. A first pod would join its predecessor's dying etcd."""
        name = host_name(pod)
        return name.endswith("-0") and any(
            container.host == name and container.is_running and container.node not in self.dead
            for container in self.containers
        )

    def _run(self, pod, restarts=0, **status):
        if self._report(pod, "Running", state={"running": {}}, restartCount=restarts, **status):
            container = self._start(pod, pod["spec"]["nodeName"])
            container.pod, container.uid = pod["metadata"]["name"], pod["metadata"]["uid"]
            container.host, container.restarts, container.reason = host_name(pod), restarts, "Error"
            self.containers.append(container)

    def _report(self, pod, phase, **container):
        metadata, status = pod["metadata"], {"phase": phase}
        if container:
            [before] = pod["status"].get("containerStatuses", [{}])
            name = pod["spec"]["containers"][0]["name"]
            status["containerStatuses"] = [before | container | {"name": name}]
        body = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}
        return self._api.request("PATCH", f"{self._pods}/{metadata['name']}/status", body)

    def _start(self, pod, node):
        spec, folder = pod["spec"], self._cluster.folder
        [container] = spec["containers"]
        names = dict(self._names)
        for volume in spec["volumes"]:
            [mount] = (m for m in container["volumeMounts"] if m["name"] == volume["name"])
            if volume.keys() & {"configMap", "secret", "hostPath"}:
                (folder / volume["name"]).mkdir(exist_ok=True)
                names[mount["mountPath"]] = str(folder / volume["name"])
            if "configMap" in volume:
                path = (
                    f"/api/v1/namespaces/{self._namespace}/configmaps/{volume['configMap']['name']}"
                )
                for file, text in self._api.request("GET", path)["data"].items():
                    self._cluster.write(f"{volume['name']}/{file}", text)
            if "secret" in volume:
                name = volume["secret"]["secretName"]
                path = f"/api/v1/namespaces/{self._namespace}/secrets/{name}"
                for file, data in self._api.request("GET", path)["data"].items():
                    self._cluster.write(f"{volume['name']}/{file}", base64.b64decode(data).decode())

        def local(text):
            for inside, outside in names.items():
                text = text.replace(inside, outside)
            return text

        def field(path):
            part, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.+)'\])?", path).groups()
            return pod[part][name][key] if key else pod[part][name]

        env = {
            entry["name"]: local(entry["value"])
            if "value" in entry
            else field(entry["valueFrom"]["fieldRef"]["fieldPath"])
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
            "HOSTNAME": host_name(pod),
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PET_NODE_NAME": "",
            "ON_NODE": node,
        }
        # Pods share no files, so a key that they agree on has come from the cluster.
        (home := folder / f"home-{pod['metadata']['uid']}").mkdir(exist_ok=True)
        env["HOME"] = str(home)
        started = self.run_command(*map(local, container["command"]), node=node, env=env)
        started.env = env
        return started
