"""Run `-m elastic_agent.torchtitan` in place of `-m torchtitan.train`, with the same arguments.

That is torchtitan's own `main`, in which the trainer goes through `prepare_trainer`.
"""

from typing import Any

import torchtitan.train
from torchtitan.trainer import Trainer

from elastic_agent.runtime.frameworks.trainers import prepare_trainer


def main() -> None:
    build = Trainer.Config.build

    def build_prepared(config: Any, **options: Any) -> Any:
        return prepare_trainer(build(config, **options))

    Trainer.Config.build = build_prepared
    torchtitan.train.main()


if __name__ == "__main__":
    main()
