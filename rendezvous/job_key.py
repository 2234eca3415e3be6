"""The secret that a job's agents and its owner share, and the credentials that are derived from it.

`elastic_agent.platforms.job_keys` finds the key. Agents never send it, or write it to etcd.
"""

import hashlib
import hmac
import json
import secrets
import shlex
from dataclasses import dataclass, field
from functools import cached_property

KEY_VARIABLE = "RESILIENT_KEY"
KEY_FILE_VARIABLE = "RESILIENT_KEY_FILE"

_GENERATED_LENGTH = 64


def new_key_text() -> str:
    return secrets.token_hex(_GENERATED_LENGTH // 2)


@dataclass(frozen=True)
class JobKey:
    text: str = field(default_factory=new_key_text, repr=False)
    # Where the key was found, as in "the Secret train-resilient-key". Messages quote it.
    origin: str = "this agent's memory"
    # The path of a key file that an agent has made, which a copy from another node may replace.
    file: str = ""
    # Tells the user how to give every node the same key, where copying `file` would not do.
    advice: str = ""
    # True if the scheduler gives all agents this key. A server without it is then another job's.
    is_from_scheduler: bool = False
    is_new: bool = field(default=False, compare=False)  # This agent has just made `file`.

    def derive(self, purpose: str, *scope: str | None) -> str:
        """Return a credential that reveals nothing of the key, nor of any other credential."""
        return hmac.digest(self._material, json.dumps([purpose, *scope]).encode(), "sha256").hex()

    def id_in(self, job_id: str) -> str:
        """Return a public value by which the agents of a job see whether they have the same key."""
        return self.derive("id", job_id)[:16]

    def how_to_share(self, host: str) -> str:
        """Say how the other nodes get the key that `host` has."""
        if self.advice:
            return self.advice
        if self.file:
            remote = f"[{host}]" if ":" in host else host
            command = shlex.join(["scp", f"{remote}:{self.file}", self.file])
            return f"Run `{command}` on each node that has another key than {host}, and start again"
        return f"This node's key is from {self.origin}. Give every node the same key"

    @cached_property
    def _material(self) -> bytes:
        """The key's bytes. A short key may be a password, so scrypt slows down guessing."""
        text = self.text.encode(errors="surrogateescape")
        if len(self.text) >= _GENERATED_LENGTH:
            return text
        return hashlib.scrypt(text, salt=b"torchrun-resilient", n=2**14, r=8, p=1)
