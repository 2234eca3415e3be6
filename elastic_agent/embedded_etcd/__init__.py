"""The etcd that one of the agents runs as its child, for a job that names none."""
