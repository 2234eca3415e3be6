"""Every command and flag, from the parsers' help texts.

This reads the parsers' fields, and never argparse's formatted output, which varies with the Python
version and the terminal. The flags of `run` come from its help, and not from the installed torch.
"""

import textwrap
from argparse import Action, ArgumentParser
from collections.abc import Iterable, Iterator

from elastic_agent.cli.job_flags import JOB_FLAGS_TITLE, add_job_flags
from elastic_agent.cli.main import COMMANDS, RUN_SUMMARY, command_parser
from elastic_agent.launch.help_format import synopsis
from elastic_agent.launch.run_help import GROUPS, described_flags
from scripts.manual.markdown import table


def sections() -> dict[str, str]:
    summaries = {"run": RUN_SUMMARY} | {name: text for name, (_, text) in COMMANDS.items()}
    rows = [(f"[`{name}`](#resilient-{name})", text) for name, text in summaries.items()]
    connection = ArgumentParser(add_help=False)
    add_job_flags(connection)
    return {
        "summary": table(["Command", "Purpose"], rows),
        "run": "\n\n".join(_run()),
        "connection flags": _arguments(connection._actions),
        **{name: "\n\n".join(_command(command_parser(name))) for name in COMMANDS},
    }


def _run() -> Iterator[str]:
    parser = described_flags("resilient run")
    yield f"```text\n{parser.usage % {'prog': parser.prog}}\n```"
    yield _wrapped(parser.description)
    for title in GROUPS:
        yield f"### {title}"
        yield _arguments(_group(parser, title))


def _command(parser: ArgumentParser) -> Iterator[str]:
    shared = _group(parser, JOB_FLAGS_TITLE)
    own = [action for action in parser._actions if action not in shared and action.dest != "help"]
    words = [parser.prog, *map(_in_usage, own)]
    if shared:
        words.append("[CONNECTION FLAGS]")
    yield f"```text\n{' '.join(words)}\n```"
    yield _wrapped(parser.description)
    yield _arguments(own)


def _group(parser: ArgumentParser, title: str) -> list[Action]:
    groups = [group for group in parser._action_groups if group.title == title]
    return [action for group in groups for action in group._group_actions]


def _in_usage(action: Action) -> str:
    is_optional = action.option_strings or action.nargs == "?"
    return f"[{synopsis(action)}]" if is_optional else synopsis(action)


def _arguments(actions: Iterable[Action]) -> str:
    rows = [(f"`{synopsis(action)}`", action.help % vars(action)) for action in actions]
    return table(["Argument", "Meaning"], rows)


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, 100, break_on_hyphens=False) for line in text.split("\n"))
