"""A restarted trainer that does not resume is ended before it can harm its checkpoints."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations.local import LocalFileSystem

from elastic_agent.boot import _resilient_checkpoint_guard as guard
from elastic_agent.diagnosis.diagnose import diagnose
from elastic_agent.policy.model import RestartPolicy

OURS = type("Callback", (), {"__module__": "elastic_agent.runtime.frameworks.lightning"})()


@pytest.fixture(autouse=True)
def after_a_restart(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    monkeypatch.setattr(guard, "_trainings", set())
    for name in ("run/checkpoint-180", "run/checkpoint-200", "torn/checkpoint-20"):
        Path(name).mkdir(parents=True)
    for name in ("checkpoint-180/trainer_state.json", "checkpoint-200/trainer_state.json"):
        Path("run", name).touch()
    Path("run/last.ckpt").touch()


def hugging_face(folder="run", step=0, limit=2, strategy="steps", callbacks=()):
    args = SimpleNamespace(output_dir=folder, save_strategy=strategy, save_total_limit=limit)
    state = SimpleNamespace(global_step=step, save_steps=20, max_steps=400, num_train_epochs=4)
    state.is_hyper_param_search = False
    return guard.hugging_face_risk(SimpleNamespace(callbacks=callbacks), args, state)


def lightning(folder="run", step=0, counts_versions=False, callbacks=()):
    callback = SimpleNamespace(dirpath=folder, save_top_k=1, FILE_EXTENSION=".ckpt")
    callback._enable_version_counter, callback._fs = counts_versions, LocalFileSystem()
    trainer = SimpleNamespace(global_step=step, fast_dev_run=False, callbacks=callbacks)
    return guard.lightning_risk(callback, trainer)


@pytest.mark.parametrize(
    ("check", "options", "risk"),
    [
        (hugging_face, {}, "step 0, and would delete run/checkpoint-200"),
        (hugging_face, {"limit": None}, "step 0, and would overwrite run/checkpoint-200"),
        (hugging_face, {"step": 100}, "step 100, and would delete run/checkpoint-200"),
        (lightning, {}, "step 0, and would overwrite the checkpoints in run"),
    ],
)
def test_what_would_be_destroyed_is_named(check, options, risk):
    assert check(**options).endswith(risk)


@pytest.mark.parametrize(
    ("check", "options"),
    [
        (hugging_face, {"step": 200}),
        (hugging_face, {"step": 180}),
        (hugging_face, {"step": 100, "limit": None}),
        (hugging_face, {"step": 100, "strategy": "epoch"}),
        (hugging_face, {"folder": "torn"}),
        (hugging_face, {"strategy": "no"}),
        (hugging_face, {"callbacks": [OURS]}),
        (lightning, {"step": 8}),
        (lightning, {"folder": "torn"}),
        (lightning, {"folder": "missing"}),
        (lightning, {"counts_versions": True}),
        (lightning, {"callbacks": [OURS]}),
    ],
)
def test_a_trainer_that_does_no_harm_goes_on(check, options):
    assert not check(**options)


def test_only_the_first_training_after_a_restart_or_a_requeue_is_checked(monkeypatch):
    assert hugging_face() and not hugging_face()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    assert not hugging_face()
    guard._trainings.clear()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert hugging_face()


def test_the_script_cannot_catch_the_error_and_the_job_is_not_restarted(job):
    Path("transformers").mkdir()
    Path("transformers/__init__.py").touch()
    Path("transformers/trainer_callback.py").write_text(
        "class CallbackHandler:\n  callbacks = ()\n  def on_train_begin(*_): print('trains')"
    )
    script = """
        from types import SimpleNamespace as Fields
        from transformers.trainer_callback import CallbackHandler
        args = Fields(output_dir="run", save_strategy="steps", save_total_limit=2)
        try:
            CallbackHandler().on_train_begin(args, Fields(global_step=0, is_hyper_param_search=0))
        finally:
            print("saves the untrained model")
    """
    [worker_exit] = job(script).run(restarts=1)
    fault = diagnose(worker_exit, [], RestartPolicy(), agent="a", node="a", seat=0)
    assert worker_exit.stdout == ""
    assert fault.fatal and "checkpoint-200" in fault.error and "prepare_trainer" in fault.advice
