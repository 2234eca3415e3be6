"""Keeps all rounds of a run in one MLflow run, and in one default TensorBoard folder.

W&B needs no patch: it takes its run id from a variable, which the agent sets. TensorBoard has no
such variable, and `MLFLOW_RUN_ID` must name an existing run, which only the server can create.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from typing import Any

# The run's id, which all workers share. A requeue keeps the id, and a new launch gets a new one.
RUN_VARIABLE = "TORCHRUN_RESILIENT_RUN_ID"

_TAG = "torchrun_resilient_run"


def install() -> None:
    if os.environ.get(RUN_VARIABLE):
        after_import = __import__("_resilient_import_hook").after_import
        after_import("mlflow.tracking.client", "MlflowClient", _MlflowRuns().patch)
        after_import("torch.utils.tensorboard.writer", "SummaryWriter", _patch_summary_writer)


def id_for_rank(run: str, rank: int) -> str:
    """Give each rank its own id: some scripts log from every rank, and ranks cannot share a run."""
    return f"{run}-rank{rank}" if rank else run


class _Ids:
    """Numbers a script's tracker runs. After a restart, it creates them in the same order again."""

    def __init__(self) -> None:
        self._made: dict[str, int] = {}  # by round, as one process may run in several rounds

    def next(self) -> str:
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._made[restarts] = number = self._made.get(restarts, 0) + 1
        own = id_for_rank(os.environ.get(RUN_VARIABLE, ""), int(os.environ.get("RANK", 0)))
        return own if number == 1 else f"{own}-{number}"


def _patch_summary_writer(writer_class: Any) -> Any:
    init, ids = writer_class.__init__, _Ids()

    def init_with_folder(
        writer: Any, log_dir: Any = None, comment: str = "", *args: Any, **kwargs: Any
    ) -> None:
        log_dir = log_dir or os.path.join("runs", ids.next() + comment)
        init(writer, log_dir, comment, *args, **kwargs)

    writer_class.__init__ = init_with_folder
    return writer_class


class _MlflowRuns:
    """Tags each MLflow run with an id, so that a restarted script resumes the same run."""

    def __init__(self) -> None:
        self._ids = _Ids()
        self._logged_params: dict[str, set[str]] = {}  # by the id of each resumed run

    def patch(self, client_class: Any) -> Any:
        create_run, log_param = client_class.create_run, client_class.log_param
        log_batch = client_class.log_batch

        def create_or_resume_run(
            client: Any,
            experiment_id: Any,
            start_time: Any = None,
            tags: Any = None,
            *a: Any,
            **k: Any,
        ) -> Any:
            # Skip nested runs: each epoch may have one.
            if "mlflow.parentRunId" not in (tags or {}):
                tags = {**(tags or {}), _TAG: self._ids.next()}
                if run := self._resume(client, experiment_id, tags[_TAG]):
                    return run
            return create_run(client, experiment_id, start_time, tags, *a, **k)

        # Keep a parameter's first value. MLflow refuses a new one, such as another host's name.
        def log_new_param(client: Any, run_id: str, key: str, value: Any, *a: Any, **k: Any) -> Any:
            if key in self._logged_params.get(run_id, ()):
                value = client.get_run(run_id).data.params[key]
            return log_param(client, run_id, key, value, *a, **k)

        def log_with_new_params(
            client: Any, run_id: str, metrics: Any = (), params: Any = (), *a: Any, **k: Any
        ) -> Any:
            if logged := self._logged_params.get(run_id):
                params = [param for param in params if param.key not in logged]
            return log_batch(client, run_id, metrics, params, *a, **k)

        client_class.create_run, client_class.log_param = create_or_resume_run, log_new_param
        client_class.log_batch = log_with_new_params
        return client_class

    def _resume(self, client: Any, experiment_id: Any, tag: str) -> Any:
        try:
            for run in client.search_runs([experiment_id], f"tags.{_TAG} = '{tag}'", max_results=1):
                client.update_run(run.info.run_id, status="RUNNING")
                self._logged_params[run.info.run_id] = set(run.data.params)
                return client.get_run(run.info.run_id)
        except Exception as error:
            notice = __import__("_resilient_notice").notice
            notice(f"warning: cannot resume the MLflow run: {error}")
        return None
