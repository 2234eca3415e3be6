"""Adds `--agent` to torchrun, which has no plug-in point for agents.

torchrun does load plug-ins for rendezvous backends, while `torch.distributed.run` is half imported:
after that module has bound the name `ArgumentParser`, and before it uses it. We rebind that name.

This code runs in every torchrun on the machine, on any system, and torch turns its exceptions into
warnings. So it imports only the standard library.
"""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

TORCHRUN = "torch.distributed.run"


def register() -> Callable[[Any], Any]:
    """The `torchrun.handlers` entry point. Returns the creator of the etcd-v3 backend."""
    for module in (sys.modules.get(TORCHRUN), sys.modules.get("__main__")):
        names = vars(module) if module else {}
        if _is_torchrun(names) and names.get("ArgumentParser") is argparse.ArgumentParser:
            names["ArgumentParser"] = ArgumentParser
    if registry := sys.modules.get("torch.distributed.elastic.rendezvous.registry"):
        vars(registry)["get_rendezvous_handler"] = _with_a_warning(registry.get_rendezvous_handler)
    return _create_handler


def _with_a_warning(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Warn if torch's own agent starts. That always goes through `launch_agent`, and so here."""

    def get_rendezvous_handler(params: Any) -> Any:
        if sys._getframe(1).f_code.co_name == "launch_agent":
            warn_of_no_effect("this program starts torch's own agent, as `elastic_launch` does")
        return stock(params)

    return get_rendezvous_handler


def warn_of_no_effect(reason: str) -> None:
    if os.environ.get("PET_AGENT"):
        from elastic_agent.boot._resilient_notice import notice

        notice(
            f"WARNING: PET_AGENT has no effect, and THIS JOB IS NOT PROTECTED: {reason}. "
            "Launch it with `resilient run`, or use elastic_agent.ResilientAgent."
        )


def _create_handler(params: Any) -> Any:
    from elastic_agent.launch.join_request import handler_for

    return handler_for(params)


class ArgumentParser(argparse.ArgumentParser):
    """Behaves like the stock parser, unless torchrun's own `main` parses an `--agent` flag."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        argv = list(sys.argv[1:] if args is None else args)
        if _may_name_an_agent(argv) and _called_by_main(sys._getframe(1)):
            from elastic_agent.launch import flags

            parsed = flags.parse(self, argv)
            if parsed.agent is not None:
                sys.exit(hand_over(parsed))
        return super().parse_args(args, namespace)


def hand_over(args: argparse.Namespace) -> int:
    if args.agent != "resilient":
        problem = f"there is no agent named {args.agent!r}. Use --agent resilient, or no --agent."
    elif sys.platform != "linux":
        problem = "--agent resilient needs Linux. Leave it out to use torchrun's own agent."
    else:
        # Otherwise each full garbage collection scans all of torch, and pauses the agent for 0.1 s.
        gc.freeze()
        from elastic_agent.launch.main import launch

        return launch(args)
    print(f"torchrun: error: {problem}", file=sys.stderr)
    return 2


def _may_name_an_agent(argv: Sequence[str]) -> bool:
    return bool(os.environ.get("PET_AGENT")) or any(
        word.partition("=")[0] == "--agent" for word in argv
    )


def _is_torchrun(names: dict[str, Any]) -> bool:
    return getattr(names.get("__spec__"), "name", None) == TORCHRUN


def _called_by_main(frame: FrameType | None) -> bool:
    """Return False if another tool is borrowing torchrun's parser."""
    while frame and _is_torchrun(frame.f_globals):
        if frame.f_code.co_name == "main":
            return True
        frame = frame.f_back
    return False
