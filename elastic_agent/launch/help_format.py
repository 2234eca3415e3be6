"""The layout of `--help`, for the agent and every command. Standard library only, like the hook.

Help texts are Markdown, because docs/reference/commands.md is generated from them. They may have
code spans, paragraphs, lists with one item on each line, and indented examples.
"""

import argparse
import re
import textwrap

# A flag or a variable stands out in a terminal without its backticks. Other code does not.
_OBVIOUS_CODE = re.compile(r"`(--[\w-]+|[A-Z_]+)`")


def synopsis(action: argparse.Action) -> str:
    """Return an argument as help shows it: `-r, --redirects STREAMS`. No `--a_b` spellings."""
    value = str(action.metavar or action.dest.upper())
    if action.nargs in ("+", "*"):
        value += " ..."
    if not action.option_strings:
        return value
    names = ", ".join([name for name in action.option_strings if "_" not in name])
    names = names or action.option_strings[0]
    return names if action.nargs == 0 else f"{names} {value}"


class HelpFormatter(argparse.HelpFormatter):
    """Unlike argparse's formatter, keeps paragraphs and never breaks a line inside a flag."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return synopsis(action)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return _wrap(" ".join(text.split()), width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        lines = []
        for line in text.split("\n"):
            if not line or line.startswith(" "):
                lines.append(line)
            else:
                lines += _wrap(line, width - len(indent), "  " if line.startswith("- ") else "")
        return textwrap.indent("\n".join(lines), indent)


def _wrap(text: str, width: int, hanging_indent: str = "") -> list[str]:
    return textwrap.wrap(
        _OBVIOUS_CODE.sub(r"\1", text),
        width,
        subsequent_indent=hanging_indent,
        break_on_hyphens=False,
        break_long_words=False,
    )
