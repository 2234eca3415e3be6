"""Whether this agent's workers make progress. `rendezvous.core.hangs` decides for the gang."""
