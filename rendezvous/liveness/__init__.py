"""Finding out, without waiting for a lease, whether another agent is dead or only cut off."""
