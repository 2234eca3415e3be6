"""The runtime's access to the probe that the agent has loaded into this worker."""

import sys

from elastic_agent.boot._resilient_probe.worker_handle import WorkerHandle, handle


def worker_handle() -> WorkerHandle:
    """Return the probe's handle. Under another launcher, return one that nothing reads.

    The running probe is the top-level `_resilient_probe`, not the copy imported above. Do not keep
    the result at import time: a fork server imports modules before the worker's probe exists.
    """
    return getattr(sys.modules.get("_resilient_probe"), "handle", handle)
