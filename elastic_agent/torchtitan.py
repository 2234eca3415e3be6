"""Run `-m elastic_agent.torchtitan` in place of `-m torchtitan.train`, with the same arguments.

This runs torchtitan's own `main`, and passes its trainer to `prepare_trainer`, together with the
value of the extra flag `--hyperparameters`.
"""

import argparse
import sys
from typing import Any

import torchtitan.train
from torchtitan.trainer import Trainer

from elastic_agent.runtime.frameworks.trainers import prepare_trainer


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--hyperparameters", choices=["new", "saved"])
    ours, sys.argv[1:] = parser.parse_known_args()
    build = Trainer.Config.build

    def build_prepared(config: Any, **options: Any) -> Any:
        return prepare_trainer(build(config, **options), hyperparameters=ours.hyperparameters)

    Trainer.Config.build = build_prepared
    torchtitan.train.main()


if __name__ == "__main__":
    main()
