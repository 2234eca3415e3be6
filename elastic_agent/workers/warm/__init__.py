"""The agent's side of warm start. The workers' side is `boot/_resilient_warm`."""
