"""Errors in a policy. Each says where the mistake is, what it is, and how to fix it."""

from pydantic import ValidationError

Location = tuple[str | int, ...]  # the keys and indexes that lead to a value


class Mistake(ValueError):
    """A wrong value, and the fix. `at` is the path from that value to its faulty part."""

    def __init__(self, message: str, *at: str | int) -> None:
        super().__init__(message)
        self.at = at


class UnknownKey(Mistake):
    """A mistake whose message already names the key, so `explain` does not add the key's path."""


class BadLine(Exception):
    """A file that cannot be parsed, with the line and the fix."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def explain(error: ValidationError) -> list[tuple[Location, str]]:
    """Return each problem in a validation error as its location and a sentence for the user."""
    problems = []
    for detail in error.errors(include_input=False):
        where = detail["loc"]
        cause = detail.get("ctx", {}).get("error")
        keys = [key for key in where if isinstance(key, str)]
        if detail["type"] == "missing":
            example = "action: restart" if keys[-1] == "action" else "when: {exit_codes: [42]}"
            text = f"this rule has no '{keys[-1]}'. Add one, such as '{example}'."
        elif isinstance(cause, Mistake):
            where += cause.at
            keys += [key for key in cause.at if isinstance(key, str)]
            is_named = isinstance(cause, UnknownKey) or not keys
            text = str(cause) if is_named else f"{'.'.join(keys)}: {cause}"
        else:
            text = f"{'.'.join(keys)}: {detail['msg']}."
        problems.append((where, text))
    return problems
