"""Pure: advice for an error that more restarts will not fix."""

import re

from elastic_agent.boot._resilient_checkpoint_guard import ERROR as CHECKPOINTS_AT_RISK
from rendezvous.core.starting_over import PREPARE_TRAINER

# The frames in which Hugging Face's or Lightning's trainer loads a checkpoint, and Hugging Face's
# error for an empty folder.
_LOADING = re.compile(
    r'transformers/(trainer|trainer_callback|integrations/deepspeed)\.py", line \d+, in '
    r"(_load_(from_checkpoint|optimizer_and_scheduler|rng_state|scaler)|load_from_json"
    r"|deepspeed_load_checkpoint)$"
    r'|connectors/checkpoint_connector\.py", line \d+, in resume_start$'
    r"|No valid checkpoint found in output directory",
    re.MULTILINE,
)


def advice_on(traceback: str) -> str:
    if f"{CHECKPOINTS_AT_RISK}: " in traceback:
        return (
            "The checkpoints are unharmed. To resume from the newest whole one, add "
            f"{PREPARE_TRAINER}. To start afresh, give the trainer another folder"
        )
    if _LOADING.search(traceback) and "elastic_agent/runtime/frameworks/" not in traceback:
        return (
            "The trainer cannot load its checkpoint, which a fault may have torn. To resume from "
            f"the newest whole one, add {PREPARE_TRAINER}"
        )
    return ""
