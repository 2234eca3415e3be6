"""The main module of a worker whose entrypoint is a callable: `python call.py FD`.

FD is a file private to this worker and its agent. It holds the pickled call, and then the result.
"""

import multiprocessing
import multiprocessing.spawn
import os
import pickle
import sys


def main() -> None:
    fd = int(sys.argv[1])
    os.set_inheritable(fd, False)
    worker = os.getpid()
    with open(fd, "r+b") as file:
        # With this set, a main module that lacks its `__name__` guard fails instead of recursing.
        state = vars(multiprocessing.current_process())
        state["_inheriting"] = True
        multiprocessing.spawn.prepare(pickle.load(file))
        function, args = pickle.load(file)
        del state["_inheriting"]
        file.seek(0)
        file.truncate()

        # Import torch only after `prepare` has put the agent's `sys.path` in place.
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def call() -> None:
            result = function(*args)
            if os.getpid() == worker:  # A process that the function has forked may return here too.
                pickle.dump(result, file)

        call()


if __name__ == "__main__":
    main()
