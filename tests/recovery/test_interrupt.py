"""Where a recoverable function may be interrupted."""

import pytest

from elastic_agent import recoverable
from elastic_agent.runtime.recovery.link import may_interrupt

RECOVERABLE = recoverable.__module__


def stack_through(*modules):
    """Return the innermost frame of calls through modules of these names, the outermost first."""
    if not modules:
        return None
    code = "import sys; frame = inner() or sys._getframe()"
    exec(code, names := {"__name__": modules[0], "inner": lambda: stack_through(*modules[1:])})
    return names["frame"]


@pytest.mark.parametrize("module", ["logging_utils", "loggingx.train", "my.logging", None])
def test_a_users_module_is_interrupted_whatever_its_name(module):
    assert may_interrupt(stack_through(RECOVERABLE, module))


@pytest.mark.parametrize(
    "module",
    ["logging", "logging.config", "importlib._bootstrap", "elastic_agent.runtime.state.state"],
)
def test_logging_imports_and_commits_are_not_interrupted(module):
    assert not may_interrupt(stack_through(RECOVERABLE, "train", module, "helper"))


def test_a_function_that_is_called_while_its_module_is_imported_is_interrupted():
    assert may_interrupt(stack_through("importlib._bootstrap", "train", RECOVERABLE, "train"))
