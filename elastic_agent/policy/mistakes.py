"""What is wrong with a policy: where, why, and the fix."""

from pydantic import ValidationError

Location = tuple[str | int, ...]  # the keys and indexes that lead to a value


class Mistake(ValueError):
    """What is wrong with a value, and the fix. `at` leads from that value to the part at fault."""

    def __init__(self, message: str, *at: str | int) -> None:
        super().__init__(message)
        self.at = at


class UnknownKey(Mistake):
    """Its message names the key."""


class BadLine(Exception):
    """What is wrong with a file before its keys can be looked at, and the fix."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def explain(error: ValidationError) -> list[tuple[Location, str]]:
    """Each of the error's problems as a sentence for the user, with its place."""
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
