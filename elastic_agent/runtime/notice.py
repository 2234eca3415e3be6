"""Messages that must reach the user, however the script has set up `logging`."""

from elastic_agent.boot._resilient_notice import notice

__all__ = ["notice"]
