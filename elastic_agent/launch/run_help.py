"""The help of `resilient run` and `torchrun --agent resilient`. Standard library only.

torchrun's own parser decides which flags are accepted. This module only describes them, because
many of torchrun's descriptions are not true of this agent.
"""

from argparse import Action, ArgumentParser
from collections.abc import Collection, Sequence

from elastic_agent.launch.help_format import HelpFormatter

USAGE = "%(prog)s [FLAG ...] SCRIPT [ARGUMENT ...]"

_DESCRIPTION = (
    "Start the agent of this node. The agent runs SCRIPT in one or more workers, and restarts the "
    "workers of all nodes together after a failure. Start one agent on every node. `resilient run` "
    "and `torchrun --agent resilient` are the same command.\n\n"
    "Everything after SCRIPT goes to the script. A flag such as `--rdzv-id` can also be spelled "
    "`--rdzv_id`, and most flags can be set by a variable such as `PET_RDZV_ID`."
)
_EXAMPLES = """\
Examples:
  One node with 8 GPUs:
    resilient run --standalone --nproc-per-node 8 train.py
  Four nodes. Run this on each, and on a fifth node to have a spare:
    resilient run --nnodes 4 --nproc-per-node 8 --master-addr node0 train.py

See also `resilient --help`, and docs/reference/differences-from-torchrun.md in the manual."""

# For each heading: every flag, followed by the name of its value if it takes one, and its help.
GROUPS = {
    "Size of the job": {
        "--nnodes N": (
            "The number of nodes that train together. The number is fixed, so a range such as "
            "`2:4` is refused. Agents beyond N wait as spares. Under Slurm, `auto` means all nodes "
            "of the job step. Default: 1."
        ),
        "--nproc-per-node N": (
            "The number of workers on each node. `gpu` starts one for each GPU, `cpu` one for each "
            "CPU that the container may use, and `auto` picks between those two. Default: 1."
        ),
    },
    "Restarts": {
        "--max-restarts N": (
            "The restart budget of the whole job. Overrides the policy's `max_restarts`, whose "
            "default is 5."
        ),
        "--restart-policy FILE": (
            "A YAML or JSON file with restart rules, timeouts, a health check and notifications. "
            "Give every agent the same policy."
        ),
        "--shutdown-timeout SECONDS": (
            "How long a worker has between the signal to stop and SIGKILL. Overrides the policy's "
            "`timeouts.stop_grace` (30 s, for a planned stop) and `timeouts.crash_grace` (1 s, "
            "after a failure)."
        ),
        "--signals-to-handle SIGNALS": (
            "More signals that make this agent leave the job in a planned stop, such as "
            "`SIGUSR1,SIGUSR2`. They are added to SIGTERM, SIGINT, SIGHUP and SIGQUIT."
        ),
    },
    "Finding the other nodes": {
        "--standalone": (
            "Run on this node alone, without etcd. The job's backend, endpoint and id are ignored, "
            "and commands such as `resilient status` cannot reach the job."
        ),
        "--rdzv-backend NAME": (
            "`etcd` uses an etcd cluster that you run, and so do `etcd-v2` and `etcd-v3`. With "
            "`static` or `c10d`, a job of several nodes starts its own, embedded etcd server. "
            "Default: `static`."
        ),
        "--rdzv-endpoint HOST:PORT": (
            "The members of your etcd cluster, separated by commas (default: `localhost:2379`), or "
            "the node that starts the embedded etcd."
        ),
        "--rdzv-id ID": (
            "The job's name, which must be the same on every node. Required with your own etcd "
            "cluster, unless Slurm or Kubernetes supplies a name."
        ),
        "--rdzv-conf KEY=VALUE,...": (
            "Options for etcd's TLS and login, for timeouts, and for the range of ports that "
            "agents listen on. See `docs/reference/rendezvous-options.md`."
        ),
        "--master-addr HOST": (
            "The node that starts the embedded etcd, with the `static` backend and no "
            "`--rdzv-endpoint`. Default: the first node of a Slurm step, or else `127.0.0.1`."
        ),
        "--master-port PORT": (
            "The embedded etcd's port on `--master-addr`. Default: 29500, or under Slurm a port "
            "derived from the job's id. Workers get this port as `MASTER_PORT` only in a job "
            "without etcd."
        ),
    },
    "This node": {
        "--node-rank N": (
            "The node rank (seat) that this agent asks for. A number of `--nnodes` or more makes "
            "the agent a spare. With the `static` backend, the agent with 0 starts the embedded "
            "etcd. Default: any free seat."
        ),
        "--node-name NAME": (
            "The name under which this machine is reported, blamed and excluded. Default: "
            "`NODE_NAME`, the scheduler's name for the node, or the host name."
        ),
        "--local-addr ADDRESS": (
            "The address at which other nodes reach this node. Default: the address from which "
            "this node reaches etcd."
        ),
        "--failure-domain NAME": (
            "The group of nodes that may fail together with this one, such as its rack. A "
            "snapshot's replica goes to another domain, and a spare comes from the lost node's "
            "domain if it can. Default: Slurm's leaf switch or block, a Kubernetes node label, or "
            "else this node alone."
        ),
        "--snapshot-interface NAME": (
            "The network interface, such as `ib0`, at whose address this node receives replicas "
            "and serves snapshots. Default: the address of `--local-addr`."
        ),
    },
    "Workers": {
        "-m --module": "Run SCRIPT as a module, like `python -m`.",
        "--no-python": "Run SCRIPT as an executable, without putting `python` before it.",
        "--run-path": (
            "Run SCRIPT, which must be an absolute path, with `runpy.run_path`. Overrides "
            "`--no-python`."
        ),
        "--role NAME": "A label for this node's workers, which get it as `ROLE_NAME`.",
        "--numa-binding MODE": (
            "Bind each worker to the CPUs near its GPU. MODE is `node`, `socket`, `exclusive` or "
            "`core-complex`."
        ),
        "--virtual-local-rank": "Show each worker only its own GPU, and set its `LOCAL_RANK` to 0.",
    },
    "Output of the workers": {
        "--log-dir FOLDER": "Where to create the log files. Default: a temporary folder.",
        "-r --redirects STREAMS": (
            "Send output to log files instead of the console: 1 for stdout, 2 for stderr, 3 for "
            "both. `0:1,1:2` chooses for each local rank."
        ),
        "-t --tee STREAMS": "Like `--redirects`, but show the output on the console too.",
        "--local-ranks-filter RANKS": (
            "Show only these local ranks on the console, such as `0,1`. Log files are not affected."
        ),
        "--log-line-prefix-template TEXT": (
            "The prefix of each line that `--tee` shows, such as `[${rank}]:`."
        ),
        "--duplicate-stdout-filters TEXTS": (
            "Copy the lines of stdout that `--tee` shows to one more file, if they contain one of "
            "these comma-separated texts."
        ),
        "--duplicate-stderr-filters TEXTS": "Like `--duplicate-stdout-filters`, for stderr.",
        "--logs-specs NAME": (
            "A `torchrun.logs_specs` entry point, whose class decides where the log files go."
        ),
        "--event-log-handler NAME": (
            "The torch event handler, such as `console`, that gets an event for each worker that "
            "ends. Default: `null`, which drops the events."
        ),
    },
    "Accepted for compatibility": {
        "--monitor-interval SECONDS": "No effect: the agent notices a worker's exit at once.",
        "--exit-barrier-timeout SECONDS": (
            "No effect: a node that finishes early waits for the others without a time limit."
        ),
        "--start-method METHOD": (
            "No effect on how workers are started. With `--run-path`, it sets the default start "
            "method of `multiprocessing` inside the workers."
        ),
    },
    "General": {
        "--agent NAME": "`resilient` makes torchrun use this agent. `resilient run` implies it.",
        "--print-completion SHELL": (
            "Print a completion script for a shell, and exit. Needs the `shtab` package."
        ),
        "-h --help": "Show this help, and exit.",
    },
}


def help_text(prog: str, actions: Sequence[Action]) -> str:
    """Describe the flags of a real parser, whichever release of torch it comes from."""
    parser = described_flags(prog, only={name for one in actions for name in one.option_strings})
    described = parser._option_string_actions.keys()
    unknown = [a for a in actions if a.option_strings and described.isdisjoint(a.option_strings)]
    if unknown:
        group = parser.add_argument_group(
            "Other flags of this torch release",
            "These descriptions are torch's own, and may not hold for this agent.",
        )
        group._group_actions += unknown
    return parser.format_help()


def described_flags(prog: str, only: Collection[str] | None = None) -> ArgumentParser:
    """Return a parser for showing help, not for parsing. By default it has all known flags."""
    parser = ArgumentParser(
        prog, USAGE, _DESCRIPTION, _EXAMPLES, formatter_class=HelpFormatter, add_help=False
    )
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for words, text in flags.items():
            names = [word for word in words.split() if word.startswith("-")]
            if only is not None and names[-1] not in only:
                continue
            if value := words.partition(names[-1])[2].strip():
                group.add_argument(*names, metavar=value, help=text)
            else:
                group.add_argument(*names, action="store_true", help=text)
    return parser
