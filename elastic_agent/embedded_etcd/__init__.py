"""The etcd that one of the agents runs as its child, if the job has no external etcd."""
