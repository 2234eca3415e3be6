"""`resilient mark-dead`, `drain`, `revive`, `restart`, `rollback` and `stop`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from elastic_agent.cli.job_flags import add_job_flags, client_for
from rendezvous.util.text import printable

_WAIT_FOR_MOVE = "Wait until the job is running without the node."
# Each command's description, and the help of its --wait flag.
_HELP = {
    "restart": (
        "Stop all workers gracefully and start them again, without using the restart budget. The "
        "new workers run your files as they are now, so this command deploys an edit. If the "
        "edited code fails, the job rolls back to the previous code.",
        "Wait until the workers run again, or after an edit until the new code has trained a few "
        "steps. Exit 1 if the edit was rolled back.",
    ),
    "rollback": (
        "Take a running job back to one of its checkpoints, as after a loss spike, without using "
        "the restart budget. Newer checkpoints are moved to a subfolder whose name begins with "
        "`_set-aside`, and none is deleted. The steps since the newest checkpoint are not saved. "
        "If there is no checkpoint of that step, nothing changes, and the command lists the steps "
        "that are kept.",
        "Wait until the workers have restored the step. Exit 1 if they could not.",
    ),
    "stop": (
        "Stop all workers gracefully, and end the job. A script that uses `State` or "
        "`prepare_trainer` saves a checkpoint first. The agents exit with code 1, because the "
        "training is not complete.",
        "Wait until the job has ended, and print which step is saved. Exit 1 if the last save "
        "failed.",
    ),
    "drain": (
        "Take a working node out of a job, as for maintenance. If the node is training, all "
        "workers stop gracefully and restart with a spare in its place, without using the restart "
        "budget. If no spare is ready, the command warns you and the job waits for a node. The "
        "node stays excluded until `resilient revive`.",
        _WAIT_FOR_MOVE,
    ),
    "mark-dead": (
        "Tell a job that a node is dead. If the node was training, the job restarts with a spare "
        "in its place, and uses one restart of its budget. The node stays excluded until "
        "`resilient revive`.\n\n"
        "The job does not wait for the node's workers to stop, and live workers could still write "
        "checkpoints. Use `resilient drain` for a node that may be alive.",
        _WAIT_FOR_MOVE,
    ),
    "revive": (
        "Lift a node's exclusion, whatever caused it. If the node's agent has exited, start a new "
        "one. The agent must pass the policy's health check before it can train.\n\n"
        "An exclusion that `resilient nodes` lists is lifted for all jobs, and needs no job id.",
        "Wait until the job has an agent on the node.",
    ),
}


def configure(parser: ArgumentParser) -> None:
    order = parser.get_default("command")
    parser.description, wait_help = _HELP[order]
    if order == "rollback":
        parser.add_argument("step", type=int, metavar="STEP", help="The step of the checkpoint.")
        parser.add_argument(
            "--skip",
            type=_step_range,
            metavar="FIRST:LAST",
            help="Leave out the optimizer's updates of these steps, both included. The first step "
            "after the checkpoint is STEP + 1.",
        )
    elif order not in ("restart", "stop"):
        parser.add_argument(
            "node", metavar="NODE", help="The node's name or address, or the id of an agent on it."
        )
    if order != "revive":
        parser.add_argument(
            "--reason", default="", metavar="TEXT", help="A note for the job's history."
        )
    parser.add_argument("--wait", action="store_true", help=wait_help)
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="Like `--wait`, but exit 1 after this long. The request stays in force.",
    )
    add_job_flags(parser)


def _step_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]+):([0-9]+)", text)):
        raise ArgumentTypeError(f"{text!r} is not a range of steps. Write it as in 1001:1200.")
    return int(match[1]), int(match[2])


def run(args: Namespace) -> int:
    method = getattr(client_for(args), args.command.replace("-", "_"))
    given = {
        name: getattr(args, name) for name in ("node", "step", "skip", "reason") if name in args
    }
    wait = args.wait if args.timeout is None else args.timeout
    print(printable(method(**given, wait=wait)))
    return 0
