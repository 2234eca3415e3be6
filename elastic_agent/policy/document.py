"""Pure: parses a YAML or JSON file into a tree of strings with line numbers.

`yaml.compose` decodes the bytes and builds the tree. It constructs no objects, so a tag cannot run
code and no scalar is given a type. Aliases are expanded here, within limits on size and depth.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import yaml

from elastic_agent.policy.mistakes import BadLine, Location
from elastic_agent.policy.values import Unquoted, fold, shown

_MAX_VALUES = 20_000  # A scalar counts once more for every 100 characters.
_MAX_DEPTH = 20
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_QUOTE_IT = "If the value is a pattern or holds any of : # [ { * & ! %, put it in single quotes."
_SAVE_IT = "Save the file as UTF-8, or as UTF-16 with a byte order mark."
_TOO_LARGE = (
    f"with its aliases expanded, the file has more than {_MAX_VALUES:,} values, "
    "which no policy needs. Remove the aliases of aliases, or check the path."
)
_TOO_DEEP = (
    "with any aliases expanded, this is nested deeper than any policy. Check the brackets. "
    "Remove the aliases of aliases, and any alias inside its own anchor."
)
# Invisible characters that YAML would refuse without a reason, or read as part of a key.
_BAD_CHARACTERS = {
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]": (
        f"is not text. Remove it, if the encoding is right. {_SAVE_IT}"
    ),
    "(?m)^\ufeff?[- ]*(\\w+: *)?\xa0": "is a no-break space. Replace it with a plain space.",
    "[\n\ufeff]\ufeff": "is a second byte order mark, as from joining two files. Remove it.",
}


@dataclass(frozen=True)
class Node:
    line: int  # For a value in a mapping, this is the line of its key.
    value: "str | list[Node] | dict[str, Node]"

    def data(self) -> object:
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.data() for key, item in self.value.items()}
        return self.value

    def line_of(self, where: Location) -> int:
        """Return the line of the value at `where`, or else of the nearest value around it."""
        if not where:
            return self.line
        step, rest = where[0], where[1:]
        if isinstance(step, int):
            # A single value may be written in place of a list.
            return (self.value[step] if isinstance(self.value, list) else self).line_of(rest)
        items = self.value.items() if isinstance(self.value, dict) else ()
        return next((v.line_of(rest) for k, v in items if fold(k) == fold(step)), self.line)


def parse(data: bytes) -> Node:
    try:
        root = yaml.compose(data, _Loader)
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise BadLine(line, f"this is not valid {error.encoding.upper()}. {_SAVE_IT}") from None
    return _Expander().expand(root, depth=0, may_be_null=True) if root else Node(1, "")


class _Loader(yaml.BaseLoader):
    """PyYAML's loader, changed to accept tabs and to give every error a line and a fix."""

    # The default is `!!str`, which would hide whether a scalar was given that tag.
    DEFAULT_SCALAR_TAG = "?"  # type: ignore[misc]
    _composed = 0

    def check_printable(self, data: str) -> None:
        for pattern, problem in _BAD_CHARACTERS.items():
            if found := re.search(pattern, data):
                line = len(data[: found.end()].splitlines())
                raise BadLine(line, f"the character U+{ord(found[0][-1]):04X} {problem}")

    def get_single_node(self) -> yaml.Node | None:
        try:
            return super().get_single_node()
        except yaml.MarkedYAMLError as error:
            raise _bad_syntax(error, self.buffer) from None
        except RecursionError:
            raise BadLine(self.line + 1, _TOO_DEEP) from None
        except (ValueError, OverflowError) as error:  # PyYAML raises these, as for "\UFFFFFFFF".
            raise BadLine(self.line + 1, f"a bad escape or number ({error}). {_QUOTE_IT}") from None

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
            raise BadLine(_line(event), f"YAML reads {shown(tag)} as a tag. {_QUOTE_IT}")
        self._composed += 1
        if self._composed > _MAX_VALUES:  # Stop early: PyYAML is slow on a large file.
            raise BadLine(_line(event), _TOO_LARGE)
        return super().compose_node(parent, index)

    def scan_to_next_token(self) -> None:
        """Accept a tab everywhere but in indentation, as YAML does and PyYAML does not."""
        super().scan_to_next_token()
        while self.buffer[self.pointer] == "\t":
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip(" -")
            while self.buffer[self.pointer] in " \t":
                self.forward()
            if indents and not self.flow_level and self.buffer[self.pointer] not in "#\r\n\0":
                raise BadLine(self.line + 1, "this line is indented with a tab. Use spaces.")
            super().scan_to_next_token()


class _Expander:
    """Copies the composed tree, in which an alias shares its anchor's node, into `Node`s."""

    def __init__(self) -> None:
        self._values = 0
        self._furthest_line = 1  # An alias has no line of its own, so errors use this one.

    def expand(self, node: yaml.Node, depth: int, may_be_null: bool = False) -> Node:
        self._furthest_line = max(self._furthest_line, line := _line(node))
        self._values += 1 + (len(node.value) // 100 if isinstance(node.value, str) else 0)
        if depth > _MAX_DEPTH:
            raise BadLine(self._furthest_line, _TOO_DEEP)
        if self._values > _MAX_VALUES:
            raise BadLine(self._furthest_line, _TOO_LARGE)
        if isinstance(node, yaml.ScalarNode):
            return Node(line, _scalar(node, may_be_null))
        if isinstance(node, yaml.SequenceNode):
            return Node(line, [self.expand(item, depth + 1) for item in node.value])
        return Node(line, self._mapping(node, depth + 1))

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Node]:
        own: dict[str, tuple[str, Node]] = {}  # by folded key
        merged: dict[str, tuple[str, Node]] = {}
        for key_node, value_node in node.value:
            key = self.expand(key_node, depth)
            if not isinstance(key.value, str):
                raise BadLine(key.line, "a key must be a name. Is this a template left unfilled?")
            value = replace(self.expand(value_node, depth, may_be_null=True), line=key.line)
            if key.value == "<<":
                merged = _inherited(value) | merged
            elif (first := own.get(fold(key.value))) is not None:
                raise BadLine(
                    key.line,
                    f"the key {shown(key.value)} is repeated, from line {first[1].line}. Keep one.",
                )
            else:
                own[fold(key.value)] = (key.value, value)
        return dict((merged | own).values())


def _line(marked: Any) -> int:
    return int(marked.start_mark.line) + 1


def _inherited(source: Node) -> dict[str, tuple[str, Node]]:
    """Return the keys that `<<` merges in. The first mapping that has a key wins."""
    keys: dict[str, tuple[str, Node]] = {}
    for mapping in source.value if isinstance(source.value, list) else [source]:
        if not isinstance(mapping.value, dict):
            raise BadLine(source.line, "'<<' merges mappings only. Give it an alias of one.")
        keys = {fold(key): (key, value) for key, value in mapping.value.items()} | keys
    return keys


def _scalar(node: yaml.ScalarNode, may_be_null: bool) -> str:
    # JSON writes a character above U+FFFF as two escapes, which PyYAML does not join.
    text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if node.style or node.tag == "tag:yaml.org,2002:str":
        return text
    if text.startswith(tuple("\u2018\u2019\u201c\u201d\u201e")):
        raise BadLine(_line(node), f"{shown(text)} is in typographic quotes. Use straight ones.")
    return "" if may_be_null and text in _NULLS else Unquoted(text)


def _bad_syntax(error: yaml.MarkedYAMLError, text: str) -> BadLine:
    problem, context = error.problem or "", error.context or ""
    # The parser notices an unclosed quote or bracket far below it, so point to where it opened.
    is_unclosed = "simple key" in context or "end of stream" in problem or "stream end" in problem
    mark = (is_unclosed and error.context_mark) or error.problem_mark
    line = min(mark.line if mark else 0, len(text.rstrip("\r\n\0").splitlines()) - 1) + 1
    if "single document" in context:
        return BadLine(line, "a second document begins here. Remove the '---'.")
    if "duplicate anchor" in context:
        return BadLine(line, "an anchor of this name is defined above. Rename one of the two.")
    if "undefined alias" in problem:
        fix = f"Define its anchor above it. {_QUOTE_IT}"
    elif "'`'" in problem:
        fix = "If this is a Markdown fence (```), remove it. Put a value in single quotes."
    elif "escape" in problem:
        fix = "In double quotes a backslash is special. Use single quotes."
    elif "quoted scalar" in context:
        fix = "Close the quote."
    elif "flow" in context and error.context_mark:
        fix = f"Check the commas, and close the bracket on line {error.context_mark.line + 1}."
    elif "simple key" in context:
        fix = "Write 'key: value', with a space after the colon."
    elif "mapping values" in problem:
        fix = "Check the indentation, and the ': ' in the line above. Quote a value that has ': '."
    else:
        fix = f"Check the indentation. {_QUOTE_IT}"
    return BadLine(line, f"this is not valid YAML ({problem[:120]}). {fix}")
