"""Who is in the gang. Knows nothing of processes, YAML or Kubernetes. All of it is private.

`records` is what is stored. `admission`, `decide`, `blame` and `seating` are the pure decisions.
`member` and `arbiter` do their I/O against a `store`. docs/protocol.md tells the story.
"""
