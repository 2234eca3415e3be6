"""Why a worker ended, as told by its exit status, its output and the known error signatures."""
