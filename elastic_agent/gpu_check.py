"""`python -m elastic_agent.gpu_check`, which is the same as `resilient check-gpus`."""

import sys

from elastic_agent.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["check-gpus", *sys.argv[1:]]))
