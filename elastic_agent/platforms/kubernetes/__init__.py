"""An agent in a Kubernetes pod. Start with `platform`, which uses the other modules."""
