"""All rounds of a job log to one run of each experiment tracker."""

import csv
import json
import re

import pytest

from tests.support.libraries import add_libraries
from tests.support.reader import Reader

VARIABLES = """
import json, os
names = ("WANDB_RUN_ID", "WANDB_RESUME")
with open(f"seen-{os.environ['RANK']}", "a") as file:
    print(json.dumps([os.environ.get(name) for name in names]), file=file)
open(f"done-{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ['RANK']}", "w").close()
while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    assert not (os.path.exists("done-0-0") and os.path.exists("done-0-1"))
"""


def seen_by_ranks(cluster, **env):
    cluster.size, cluster.workers, cluster.script = 1, 2, [cluster.write("job.py", VARIABLES)]
    cluster.env |= env
    assert cluster.start("node0").wait() == 0
    files = sorted(cluster.folder.glob("seen-*"))
    return [list(map(json.loads, file.read_text().splitlines())) for file in files]


def test_each_rank_has_a_wandb_id_of_its_own_that_outlasts_a_restart(cluster):
    [(first, _), again], [(other, _), other_again] = seen_by_ranks(cluster)
    assert (again, other_again) == ([first, "allow"], [other, "allow"])
    assert first and first != other


def test_the_users_own_values_are_left_alone(cluster):
    seen = seen_by_ranks(cluster, WANDB_RUN_ID="mine", WANDB_RESUME="must")
    assert seen == [[["mine", "must"]] * 2] * 2


# This follows the guide's snippet, which starts the runs and defines `log`.
TRACKED = """
import os, signal
import torch
from lightning.pytorch import Trainer, LightningModule, loggers
from transformers import Trainer as HuggingFace, TrainingArguments
import elastic_agent

round_ = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
mlflow.log_param("round", round_)
mlflow.log_params({"pid": os.getpid(), "rate": 0.1})
log(round_, 1.0)
print("wandb run", wandb.run.id)

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def forward(self, x):
        return {"loss": self.net(x).sum()}

    def training_step(self, batch, _):
        if self.global_step == 3 * round_ + 3:
            os.kill(os.getpid(), signal.SIGKILL)
        self.log("loss", loss := self(batch)["loss"])
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

arguments = TrainingArguments("hf", use_cpu=True, max_steps=1, report_to="tensorboard")
data = torch.utils.data.StackDataset(x=torch.ones(8, 1))
elastic_agent.prepare_trainer(HuggingFace(Model(), arguments, train_dataset=data)).train()

loader = torch.utils.data.DataLoader(torch.ones(8, 1))
both = [loggers.TensorBoardLogger("board"), loggers.CSVLogger("table")]
trainer = Trainer(accelerator="cpu", max_epochs=1, logger=both, log_every_n_steps=1)
elastic_agent.prepare_trainer(trainer, overhead=None).fit(Model(), loader)
print("runs", len(runs := mlflow.search_runs(output_format="list")), "with",
      len(mlflow.MlflowClient().get_metric_history(runs[0].info.run_id, "loss")), "values")
"""


@pytest.mark.long
def test_three_rounds_are_one_run_in_each_real_tracker(cluster):
    add_libraries(cluster, "trackers")
    cluster.env |= {
        "CUDA_VISIBLE_DEVICES": "",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
    }
    with Reader(cluster, "how-to/trackers.md") as reader:
        cluster.write("job.py", reader.take("Log as usual") + TRACKED)
        reader.follow("Check the result", count=1)
        output = reader.type("resilient run --standalone job.py")
        reader.follow("Check the result")
    [folder] = cluster.folder.glob("runs/*")
    assert re.findall(r"wandb run (\w+)\n", output) == [folder.name] * 3
    assert "runs 1 with 3 values" in output
    for pattern in ("hf/runs/*", "board/*/version_*", "table/*/version_*"):
        assert len(list(cluster.folder.glob(pattern))) == 1, pattern
    with (cluster.folder / "table/lightning_logs/version_0/metrics.csv").open() as file:
        assert {int(row["step"]) for row in csv.DictReader(file)} == set(range(8))
