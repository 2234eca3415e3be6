"""Pure: whether a fork server's imports are still right for the user's code after an edit."""

import ast
import re
from collections.abc import Mapping

from elastic_agent.boot._resilient_warm.user_code import SourceFile

# The values that such code sets may come from any file, and a later import may read them.
_CHANGES_THE_PROCESS = re.compile(
    rb"environ(\[[^=\n]*\] *=[^=]|\.(update|setdefault|pop)| *\|=)|putenv|dotenv|sys\.path"
)


def keep_set_up(before: Mapping[str, bytes], edited: Mapping[str, bytes]) -> bool:
    """`before` has all of the user's files by path, and `edited` the new text of some."""
    if any(map(_CHANGES_THE_PROCESS.search, [*before.values(), *edited.values()])):
        return False
    try:
        return all(_set_up(before[path]) == _set_up(source) for path, source in edited.items())
    except (SyntaxError, ValueError, RecursionError):
        return False


def _set_up(source: bytes) -> object:
    """Return what the file patches, and its imports, with whether each is at the program's top."""
    file = SourceFile(source)
    # With no package known as the user's own, more counts as an effect, which is the safe side.
    tops = [file.first_effect(is_main=is_main, own_packages=()) for is_main in (True, False)]
    imports = [
        (ast.dump(node), [node.lineno < top for top in tops])
        for node in ast.walk(file.tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    return file.patches(), imports, [top == float("inf") for top in tops]
