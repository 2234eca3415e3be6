"""Noticing that an agent's process has died, long before its lease ends."""
