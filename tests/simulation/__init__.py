"""The real agent, member and arbiter on virtual time, with no process and no socket."""
