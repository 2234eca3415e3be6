"""Kubernetes: `platform` is the way in, and `provider` moves a job's pods off bad nodes."""
