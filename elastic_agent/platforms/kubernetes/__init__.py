"""Kubernetes: `platform` is the way in, and `provider` moves a PyTorchJob's pods off bad nodes."""
