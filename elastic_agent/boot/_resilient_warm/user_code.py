"""Parses one of the user's files, to find the statements that could affect a later import."""

from __future__ import annotations

import ast
import math
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Sequence

ANY_NAME = "*"

# Calls without side effects. A name that ends in a dot stands for a whole module.
_PURE_CALLS = (
    *(f"builtins.{name}" for name in ("bool", "int", "float", "str", "len", "range", "object")),
    *(f"builtins.{name}" for name in ("dict", "list", "set", "frozenset", "tuple", "print")),
    *(f"builtins.{name}" for name in ("property", "classmethod", "staticmethod", "hasattr")),
    *("abc.", "collections.", "dataclasses.", "enum.", "math.", "os.path.", "typing."),
    *("functools.wraps", "functools.partial", "functools.cache", "functools.lru_cache"),
    *("functools.cached_property", "contextlib.contextmanager", "logging.getLogger"),
    *("os.getcwd", "os.getenv", "pathlib.Path", "re.compile"),
    *("torch.no_grad", "torch.enable_grad", "torch.inference_mode"),
)
# Methods of strings, paths and properties that have no side effects.
_PURE_METHODS = ("absolute", "expanduser", "format", "lower", "resolve", "setter", "split", "strip")
# The fork server repeats these changes, and each forked worker checks that it makes the same.
_REPEATED_CALLS = ("os.environ.", "sys.path.")
_REPEATED_TARGET = "os.environ"
_SETTERS = (
    *("builtins.setattr", "builtins.delattr"),
    *("unittest.mock.patch", "unittest.mock.patch.object"),
)


class SourceFile:
    def __init__(self, source: bytes) -> None:
        """Raise `SyntaxError` or `ValueError` if `source` is not valid Python."""
        self.tree = ast.parse(source)
        self._names: dict[str, str] = {}  # the dotted name that each local name stands for
        for node in ast.walk(self.tree):
            self._note_names(node)

    def first_effect(self, *, is_main: bool, own_packages: Collection[str]) -> float:
        """Return the line of the first statement that could affect a later import, or infinity.

        Only imports, definitions and constants count as harmless. A class does only if its bases
        are the user's, torch's or the standard library's: another base may register its subclasses.
        """
        self._is_main = is_main
        self._plain_bases = {"", "torch", *own_packages, *sys.stdlib_module_names}
        return self._first_effect_in(self.tree.body)

    def patches(self) -> set[tuple[str, str]]:
        """Return (the owner's dotted name, attribute) for each attribute that the file sets."""
        found = set()
        for node in ast.walk(self.tree):
            match node:
                case ast.Attribute(value=owner, attr=name, ctx=ast.Store() | ast.Del()):
                    found.add((self._resolve(owner), name))
                case ast.Call(func=function, args=args) if self._resolve(function) in _SETTERS:
                    found.update(self._patched_by_call(args))
        return found

    def _patched_by_call(self, arguments: Sequence[ast.expr]) -> Iterator[tuple[str, str]]:
        match arguments:
            case [ast.Constant(value=str(target)), *_]:
                owner, _, name = target.rpartition(".")
                yield owner, name
            case [patched, ast.Constant(value=str(name)), *_]:
                yield self._resolve(patched), name
            case [patched, *_]:
                yield self._resolve(patched), ANY_NAME

    def _note_names(self, node: ast.AST) -> None:
        """Record the names that `node` binds. Definitions and relative imports start with "."."""
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    package = alias.name.partition(".")[0]
                    self._names[alias.asname or package] = alias.name if alias.asname else package
            case ast.ImportFrom(module=module, names=aliases, level=level):
                for alias in aliases:
                    self._names[alias.asname or alias.name] = f"{'.' * level}{module}.{alias.name}"
            case ast.Module(body=statements):
                for one in statements:
                    if isinstance(one, ast.FunctionDef | ast.ClassDef):
                        self._names[one.name] = f".{one.name}"

    def _resolve(self, node: ast.expr) -> str:
        """Return the dotted name that an expression stands for, as far as the imports tell."""
        match node:
            case ast.Name(id=name):
                is_builtin = hasattr(sys.modules["builtins"], name)
                return self._names.get(name, f"builtins.{name}" if is_builtin else "?")
            case ast.Attribute(value=owner, attr=name):
                return f"{self._resolve(owner)}.{name}"
        return "?"

    def _first_effect_in(self, statements: Sequence[ast.stmt]) -> float:
        lines = map(self._first_effect_of, statements)
        return next((line for line in lines if line < math.inf), math.inf)

    def _first_effect_of(self, statement: ast.stmt) -> float:
        inside: list[ast.stmt] = []
        match statement:
            case ast.Import() | ast.ImportFrom() | ast.Pass():
                is_harmless = True
            case ast.Expr() | ast.Assert() | ast.Raise():
                is_harmless = self._is_pure(statement)
            case ast.Assign(targets=targets) | ast.Delete(targets=targets):
                is_harmless = all(map(self._is_own_target, targets)) and self._is_pure(statement)
            case ast.AnnAssign(target=target):
                is_harmless = self._is_own_target(target) and self._is_pure(statement)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                is_harmless = self._is_plain_function(statement)
            case ast.ClassDef(body=inside):
                is_harmless = self._is_plain_class(statement)
            case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=last):
                is_harmless = True
                inside = [*body, *(s for handler in handlers for s in handler.body), *orelse, *last]
            case ast.If(test=test, body=body, orelse=orelse):
                if (outcome := self._outcome_of(test)) is not None:
                    return self._first_effect_in(body if outcome else orelse)
                # A conditional import ends the top, because another rank or round may skip it.
                inside, nodes = [*body, *orelse], ast.walk(statement)
                has_import = any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)
                is_harmless = self._is_pure(test) and not has_import
            case _:
                is_harmless = False
        if is_harmless:
            return self._first_effect_in(inside)
        return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))

    def _outcome_of(self, test: ast.expr) -> bool | None:
        text = ast.unparse(test)
        if text in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
            return False
        return self._is_main if text == "__name__ == '__main__'" else None

    def _is_own_target(self, target: ast.expr) -> bool:
        match target:
            case ast.Tuple(elts=parts):
                return all(map(self._is_own_target, parts))
            case ast.Subscript(value=container):
                return self._resolve(container) == _REPEATED_TARGET
        return isinstance(target, ast.Name)

    def _is_plain_function(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        return (
            function.name not in ("__init_subclass__", "__set_name__")
            and all(map(self._is_pure_decorator, function.decorator_list))
            and self._is_pure(function.args)
        )

    def _is_plain_class(self, definition: ast.ClassDef) -> bool:
        bases = [b.value if isinstance(b, ast.Subscript) else b for b in definition.bases]
        return (
            all(self._resolve(base).partition(".")[0] in self._plain_bases for base in bases)
            and all(self._resolve(option.value) == "abc.ABCMeta" for option in definition.keywords)
            and all(map(self._is_pure_decorator, definition.decorator_list))
        )

    def _is_pure_decorator(self, decorator: ast.expr) -> bool:
        is_a_call = isinstance(decorator, ast.Call)
        return self._is_pure(decorator) if is_a_call else self._is_pure_function(decorator)

    def _is_pure(self, node: ast.AST) -> bool:
        calls = (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))
        return all(self._is_pure_function(call.func) for call in calls)

    def _is_pure_function(self, function: ast.expr) -> bool:
        name = self._resolve(function)
        if name.startswith("?."):
            return name.rpartition(".")[2] in _PURE_METHODS
        return any(
            name.startswith(known) if known.endswith(".") else name == known
            for known in (*_PURE_CALLS, *_REPEATED_CALLS)
        )
