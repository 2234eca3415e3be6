"""The Python API, from its docstrings.

The source is parsed and not imported, so the text depends on no installed version of torch.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import elastic_agent
from scripts.manual.markdown import table

ROOT = Path(__file__).parents[3]
WIDTH = 100

# These classes have other public methods, which only torch or pydantic calls.
METHODS = {"SnapshotStorage": ("is_due", "close"), "RestartPolicy": ("load",)}
EXCEPTIONS = {
    "worker exceptions": (
        "elastic_agent.runtime.state.StateLostError",
        "elastic_agent.runtime.checkpoints.parts.MismatchError",
        "elastic_agent.runtime.errors.BadStepError",
        "elastic_agent.runtime.errors.NoRoomError",
        "elastic_agent.runtime.errors.SaveError",
        "elastic_agent.runtime.errors.DiskError",
        "elastic_agent.runtime.errors.DamageError",
        "elastic_agent.runtime.errors.UnfitNodeError",
        "elastic_agent.runtime.errors.PeerLostError",
        "elastic_agent.runtime.errors.HolderLostError",
        "elastic_agent.runtime.errors.SnapshotsStopped",
        "elastic_agent.runtime.recovery.link.Interrupted",
    ),
    "launcher exceptions": (
        "rendezvous.errors.ResilientError",
        "rendezvous.errors.UsageError",
        "rendezvous.errors.UnreachableError",
        "elastic_agent.platforms.plain.JobKeyError",
        "rendezvous.errors.ExcludedError",
        "rendezvous.errors.RecreateError",
        "rendezvous.errors.RecordError",
        "rendezvous.errors.NewerFormatError",
    ),
}
_LINKED = {name.rpartition(".")[2] for names in EXCEPTIONS.values() for name in names}
_COLUMNS = {
    "Args": ("Argument", "Meaning"),
    "Attributes": ("Attribute", "Meaning"),
    "Raises": ("Raises", "When"),
}

Definition = ast.ClassDef | ast.FunctionDef


def sections() -> dict[str, str]:
    parts = {name: _public_name(name) for name in elastic_agent.__all__}
    parts |= {section: map(_exception, names) for section, names in EXCEPTIONS.items()}
    return {section: "\n\n".join(paragraphs) for section, paragraphs in parts.items()}


def callables_of(name: str) -> dict[str, tuple[ast.FunctionDef, str]]:
    """Return a public name's own signature and docstring, followed by those of its methods."""
    node = _find(f"{elastic_agent._HOMES[name]}.{name}")
    if isinstance(node, ast.FunctionDef):
        return {name: (node, _docstring(node))}
    # `RestartPolicy` declares its constructor under `if TYPE_CHECKING`.
    for_type_checkers = [one for part in node.body if isinstance(part, ast.If) for one in part.body]
    methods = {f.name: f for f in node.body + for_type_checkers if isinstance(f, ast.FunctionDef)}
    public = METHODS.get(name) or [method for method in methods if not method.startswith("_")]
    return {name: (methods["__init__"], _docstring(node))} | {
        f"{name}.{method}": (methods[method], _docstring(methods[method])) for method in public
    }


def parameters_of(function: ast.FunctionDef) -> list[str]:
    """Return the parameters as they are written, without `self` and the type annotations."""
    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults

    def written(arg: ast.arg, default: ast.expr | None) -> str:
        return f"{arg.arg}={ast.unparse(default)}".replace("'", '"') if default else arg.arg

    parameters = [one for one in map(written, positional, defaults) if one not in ("self", "cls")]
    if args.posonlyargs:
        parameters.insert(len(parameters) - len(args.args), "/")
    if args.kwonlyargs:
        parameters += ["*", *map(written, args.kwonlyargs, args.kw_defaults)]
    if args.kwarg:
        parameters.append(f"**{args.kwarg.arg}")
    return parameters


def _find(full_name: str) -> Definition:
    module, _, name = full_name.rpartition(".")
    path = ROOT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    body = ast.parse(path.read_text()).body
    # An overloaded function's implementation comes last.
    return [node for node in body if isinstance(node, Definition) and node.name == name][-1]


def _docstring(node: Definition) -> str:
    if text := ast.get_docstring(node):
        return text
    raise ValueError(f"{node.name} is public, and needs a docstring")


def _public_name(name: str) -> Iterator[str]:
    for title, (function, docstring) in callables_of(name).items():
        if title != name:
            yield f"### {title}"
        yield f"```text\n{_signature(title, function)}\n```"
        yield from _markdown(docstring)


def _signature(title: str, function: ast.FunctionDef) -> str:
    parameters = parameters_of(function)
    if len(line := f"{title}({', '.join(parameters)})") <= WIDTH:
        return line
    return "\n".join([f"{title}(", *(f"    {parameter}," for parameter in parameters), ")"])


def _exception(full_name: str) -> str:
    node = _find(full_name)
    assert isinstance(node, ast.ClassDef)
    bases = " and ".join(f"`{ast.unparse(base)}`" for base in node.bases)
    paragraphs = _markdown(_docstring(node))
    return "\n\n".join([f"#### {node.name}", *paragraphs, f"Subclass of {bases}."])


def _markdown(docstring: str) -> Iterator[str]:
    """Convert a docstring in Google's style, in which no section holds a blank line."""
    for paragraph in docstring.split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading == "Returns":
            text = " ".join(["**Returns:**", *body.split()])
            yield textwrap.fill(text, WIDTH, break_on_hyphens=False)
        elif heading in _COLUMNS:
            entries = re.findall(r"(?m)^    (\S+): (.*(?:\n     .*)*)", body)
            yield table(_COLUMNS[heading], ((_code(name), text) for name, text in entries))
        else:
            yield paragraph


def _code(name: str) -> str:
    return f"[`{name}`](#{name.lower()})" if name in _LINKED else f"`{name}`"
