"""A recipe lists the imports for a fork server. Workers record it, and spares get a copy."""

import ast
import base64
import contextlib
import hashlib
import hmac
import re
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence

from pydantic import Field

from elastic_agent.boot._resilient_warm.user_code import SourceFile
from rendezvous.records.base import FrozenModel, Record

# Only variables that match this are shared through the store, which must hold no secret.
_SHARED = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|NUMEXPR|TORCH|TORCHINDUCTOR|TORCHDYNAMO|PYTORCH|TRITON|CUDA|CUBLAS"
    r"|NCCL|HF|TRANSFORMERS|TOKENIZERS|TF)_(?!.*(TOKEN|SECRET|KEY|PASS|CRED|AUTH|URL|ENDPOINT))"
)
# Matches code that sets variables or `sys.path`. An import may read those values, and they may come
# from any of the user's files, so every edit then counts.
_CHANGES_THE_PROCESS = re.compile(
    rb"environ(\[[^=\n]*\] *=[^=]|\.(update|setdefault|pop)| *\|=)|putenv|dotenv|sys\.path"
)

# Returns what a worker would get if it imported a file now, or None if that is not readable.
SourceOf = Callable[[str], bytes | None]


class ImportStep(FrozenModel):
    env: dict[str, str | None]  # the variables that the script had changed before these imports
    path: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # added to `sys.path`: front and back
    is_late: bool = False  # whether the imports come after the top of the program
    modules: tuple[str, ...]


class Recipe(FrozenModel):
    steps: tuple[ImportStep, ...]
    # "file:line" of the user's first statement that could affect a later import.
    end_of_top: str = ""
    left_out: tuple[str, ...] = ()  # installed modules that are imported later, except torch's
    direct: tuple[str, ...] = ()  # the packages that the user's own code was the first to import
    own: tuple[str, ...] = ()  # the user's packages
    sources: dict[str, str] = Field(default_factory=dict)  # their files, with a digest of each
    libraries: tuple[str, ...] = ()  # the folders that installed modules are in
    varying: tuple[str, ...] = ()  # variables that the script sets differently in some workers

    @property
    def modules(self) -> set[str]:
        return {name for step in self.steps for name in step.modules}

    @property
    def is_worthwhile(self) -> bool:
        """A server is not worth its memory for the standard library alone, which loads quickly."""
        return any(name.partition(".")[0] not in sys.stdlib_module_names for name in self.modules)

    def extends(self, earlier: "Recipe", is_read: Callable[[str], bool] = bool) -> bool:
        """Whether a server that has loaded `earlier` can load this recipe on top of it.

        `is_read` says whether that server's imports have read a variable. By default, all have.
        """
        envs, loaded = [step.env for step in self.steps], earlier.modules
        return (
            all(step.env in envs for step in earlier.steps)
            and loaded.isdisjoint(self.own)
            and not any(map(is_read, set(self.varying) - set(earlier.varying)))
            and all(self.sources.get(path, old) == old for path, old in earlier.sources.items())
        )

    def edited_files(self, source_of: SourceOf) -> list[str]:
        """List the user's files that have changed since the recipe was recorded. This blocks."""
        return [path for path, old in self.sources.items() if digest(source_of(path)) != old]


def combined(workers: Sequence[Recipe], varying: Sequence[str], source_of: SourceOf) -> Recipe:
    """Return the first worker's recipe, with what the other workers add to it. This blocks."""
    common = set.intersection(*(recipe.modules for recipe in workers))

    def settings(recipe: Recipe) -> set[tuple[str, str | None]]:
        steps = (step for step in recipe.steps if not common.isdisjoint(step.modules))
        return {pair for step in steps for pair in step.env.items()}

    differing = {name for other in workers for name, _ in settings(other) ^ settings(workers[0])}
    indirect = {name for recipe in workers for name in recipe.modules - set(recipe.direct)}
    return workers[0].replace(
        direct=tuple(name for name in workers[0].direct if name not in indirect),
        own=tuple(sorted({name for recipe in workers for name in recipe.own})),
        sources={path: digest(source_of(path)) for recipe in workers for path in recipe.sources},
        varying=tuple(sorted({*differing, *varying})),
    )


def digest(source: bytes | None) -> str:
    return "" if source is None else hashlib.sha256(source).hexdigest()[:16]


def edits_preserve_imports(before: Mapping[str, bytes], edited: Mapping[str, bytes]) -> bool:
    """Whether a server's imports survive an edit. `before` has all the user's files, by path."""
    if any(map(_CHANGES_THE_PROCESS.search, [*before.values(), *edited.values()])):
        return False
    try:
        return all(
            _import_behaviour(before[path]) == _import_behaviour(source)
            for path, source in edited.items()
        )
    except (SyntaxError, ValueError, RecursionError):
        return False


def _import_behaviour(source: bytes) -> object:
    """Return the file's patches and imports, and whether each import is at the program's top."""
    file = SourceFile(source)
    # Treating no package as the user's own makes more statements count as effects, which is safe.
    tops = [file.first_effect(is_main=is_main, own_packages=()) for is_main in (True, False)]
    imports = [
        (ast.dump(node), [node.lineno < top for top in tops])
        for node in ast.walk(file.tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    return file.patches(), imports, [top == float("inf") for top in tops]


class SharedRecipe(Record):
    """A recipe in the store. A spare imports the modules that it names, so `seal` is its HMAC.

    The HMAC key is derived from the script's text and arguments, which are not in the store.
    """

    packed: str
    seal: str

    @classmethod
    def of(cls, recipe: Recipe, key: bytes) -> "SharedRecipe":
        steps = tuple(
            step.replace(env={k: v for k, v in step.env.items() if _SHARED.match(k)})
            for step in recipe.steps
        )
        text = recipe.replace(steps=steps).model_dump_json().encode()
        packed = base64.b64encode(zlib.compress(text)).decode()
        return cls(packed=packed, seal=_sign(key, packed))

    def verified(self, key: bytes) -> Recipe | None:
        if not hmac.compare_digest(self.seal.encode(), _sign(key, self.packed).encode()):
            return None
        with contextlib.suppress(ValueError, zlib.error):
            text = zlib.decompressobj().decompress(base64.b64decode(self.packed), 8 << 20)
            recipe = Recipe.model_validate_json(text)
            is_plain = all(_SHARED.match(name) for step in recipe.steps for name in step.env)
            return recipe if is_plain else None
        return None


def _sign(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(), "sha256").hexdigest()
