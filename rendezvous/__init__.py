"""Who is in the gang. Knows nothing of processes, YAML or Kubernetes. All of it is private.

`records` is what is stored. `admission` and `decide` are the pure decisions, and `decide` draws on
`blame`, `seating`, `hangs`, `supply`, `amnesia` and `orders`. `joining`, `member` and `arbiter` do
their I/O against a `store`. docs/protocol.md tells the story.
"""
