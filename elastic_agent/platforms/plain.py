"""The questions that a platform answers, with the answers for a machine that has no scheduler."""

import socket
from collections.abc import Callable, Iterable, Mapping

from elastic_agent.platforms import key_files
from elastic_agent.platforms.allocation import Allocation
from elastic_agent.platforms.command import CommandProvider
from elastic_agent.platforms.scheduler import Scheduler
from elastic_agent.policy.fields import ProviderName
from elastic_agent.policy.model import RestartPolicy
from rendezvous.arbiter.dispatch import Provider
from rendezvous.errors import ExcludedError, RecreateError, UsageError
from rendezvous.job_key import JobKey
from rendezvous.options import parse_name
from rendezvous.settings import JoinRequest, Settings
from rendezvous.util.net import is_local

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_EXCLUDED = 200
EXIT_RECREATE = 201


class Platform:
    """A subclass overrides what its scheduler does differently. Methods may block."""

    job_id: str | None = None  # for a job that was given no --rdzv-id
    submission: str | None = None  # tells one submission of a job from the next
    queued_as = ""  # this and `requeues` are as in `JobSpec`
    requeues = 0
    fallback_output: str | None = None  # a file, if what reads the agent's output may be lost
    # A provider has started this agent, with the command line of another.
    is_helper = False
    handle = ""  # what the platform's provider knows this agent by
    starter: str | None = ""  # as in `JoinRequest`
    code_folder: str | None = None  # where the job's code can outlast a requeue
    default_provider: ProviderName = "spares"
    # An agent on an excluded node stays, without a seat, where it would otherwise exit.
    idles_when_excluded = False
    # The scheduler may start more agents than --nnodes, so even a job of one seat needs an etcd.
    may_start_spares = False

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def configure(
        self, policy: Callable[[], RestartPolicy], *, has_auto_size: bool = False
    ) -> None:
        """Call this before all else. `policy` may raise, so it is called only if it matters."""

    def auto_size(self) -> int:
        raise UsageError(
            "--nnodes auto is the size of a Slurm step, and this agent is in none. Start it with "
            "srun, or give the gang's size as a number."
        )

    def etcd_address(self, size: int) -> tuple[str, int] | None:
        """Where the embedded etcd starts, for a job whose flags name no address."""
        return None

    def job_key(self, *, is_needed: bool) -> JobKey | None:
        """Return the key that the job's other agents find too, after making it if need be.

        If `is_needed` is false, the job may run without a common key, so lacking one is no error.
        """
        return next(filter(None, map(key_files.read_or_make, key_files.on_this_machine())), None)

    def node_name(self, given: str | None) -> str:
        """`given` is the user's choice, which comes first."""
        name = given or self._environ.get("NODE_NAME") or self._default_node_name()
        return parse_name("the node name", name)

    def is_this_host(self, host: str) -> bool:
        return is_local(host)

    def peer_names(self, first: str) -> list[str]:
        """The host names of some other agents, given that of the job's first."""
        return []

    def provider_name(self, policy: RestartPolicy) -> ProviderName:
        placement = policy.placement
        return "command" if placement.command else placement.provider or self.default_provider

    def provider(self, policy: RestartPolicy, request: JoinRequest) -> Provider | None:
        """Return what gets the job new nodes, or None if it has only its spares."""
        name = self.provider_name(policy)
        if name == "kubernetes":
            raise UsageError(
                "the policy's provider is kubernetes, and this is not a pod of a PyTorchJob, or "
                "one of a TrainJob, JobSet or indexed Job that may read itself. Write 'provider: "
                "auto', or give such a pod that permission and POD_NAME from metadata.name."
            )
        if name == "slurm":
            raise UsageError(
                "the policy's provider is slurm, and this agent is in no Slurm step. Start it with "
                "srun, or write 'provider: auto'."
            )
        return CommandProvider(policy.placement.command, request) if name == "command" else None

    def scheduler(self, settings: Settings) -> Scheduler | None:
        return None

    def allocation(self, request: JoinRequest, policy: RestartPolicy) -> Allocation | None:
        return None

    def launch_advice(self, request: JoinRequest, workers: int) -> Iterable[str]:
        """As `advice`, for what can be told only from a launch line."""
        return ()

    def advice(self, size: int, policy: RestartPolicy) -> Iterable[str]:
        """Say what the job's set-up lacks for recovery to work, with the fix for each thing."""
        return ()

    def exit_code(self, error: Exception, settings: Settings | None) -> int:
        """Return the code for an agent that `error` ends. `settings` are None if not yet known."""
        if isinstance(error, ExcludedError):
            return EXIT_EXCLUDED
        if isinstance(error, RecreateError):
            return EXIT_RECREATE
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED

    def least_lifetime(self, exit_code: int) -> float:
        """The seconds from its start that an agent must let pass before it exits with this code."""
        return 0.0

    def _default_node_name(self) -> str:
        # A container may be given Slurm's name for the node and none of its other variables.
        return self._environ.get("SLURMD_NODENAME") or socket.gethostname()
