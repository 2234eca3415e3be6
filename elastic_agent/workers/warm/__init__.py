"""The agent's side of warm start. The workers' side is `runtime/boot/_resilient_warm`."""
