"""Pure: from YAML or JSON text to a tree of strings that remembers its line numbers.

The tree is built from the parser's events, so no tag constructs anything, no scalar is given a
type, and an alias counts towards the limits before it is expanded. PyYAML's composer cannot do
that job: it refuses an anchor that is defined twice, which YAML allows, accepts an alias that
contains itself, drops the line of an alias, and has no limit on depth or size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import yaml

from elastic_agent.policy.decoding import UNDECODABLE
from elastic_agent.policy.mistakes import BadLine, Location
from elastic_agent.policy.values import Unquoted, fold, shown

_MAX_WEIGHT = 20_000  # a value weighs 1, and 1 more for every 100 characters
_MAX_DEPTH = 20
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_QUOTE_IT = "If the value is a pattern or holds any of : # [ { * & ! %, put it in single quotes."


@dataclass(frozen=True)
class Node:
    line: int  # of its key, if it has one
    value: "str | list[Node] | dict[str, Node]"

    @property
    def height(self) -> int:
        """How many levels it has below it, with its aliases expanded."""
        if isinstance(self.value, str):
            return 0
        items = self.value.values() if isinstance(self.value, dict) else self.value
        return max((1 + item.height for item in items), default=0)

    def data(self) -> object:
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.data() for key, item in self.value.items()}
        return self.value

    def line_of(self, where: Location) -> int:
        """The line of the value there, or of the nearest one around it."""
        if not where:
            return self.line
        step, rest = where[0], where[1:]
        if isinstance(step, int):
            # One value may stand for a list of it.
            return (self.value[step] if isinstance(self.value, list) else self).line_of(rest)
        items = self.value.items() if isinstance(self.value, dict) else ()
        return next((v.line_of(rest) for k, v in items if fold(k) == fold(step)), self.line)


def parse(text: str) -> Node:
    parser = _Parser(text)
    try:
        documents = [node for node in _Builder(parser).documents() if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _bad_syntax(error, text) from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out, as for "\UFFFFFFFF".
        raise BadLine(parser.line + 1, f"a bad escape or number ({error}). {_QUOTE_IT}") from None
    if len(documents) > 1:
        raise BadLine(documents[1].line, "a second document begins here. Remove the '---' above.")
    return documents[0] if documents else Node(1, "")


class _Parser(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """Allow a tab wherever YAML does, which PyYAML does not: everywhere but in indentation."""
        super().scan_to_next_token()
        while self.buffer[self.pointer] == "\t":
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip(" -")
            while self.buffer[self.pointer] in " \t":
                self.forward()
            if indents and not self.flow_level and self.buffer[self.pointer] not in "#\n\0":
                raise BadLine(self.line + 1, "this line is indented with a tab. Use spaces.")
            super().scan_to_next_token()


class _Builder:
    def __init__(self, parser: _Parser) -> None:
        self._events: Iterator[yaml.Event] = iter(parser.get_event, None)
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._weight = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, depth=0, may_be_null=True)

    def _node(self, event: yaml.Event, depth: int, may_be_null: bool = False) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, depth)
        if depth > _MAX_DEPTH:
            raise BadLine(line, "this is nested deeper than any policy. Check the brackets.")
        if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
            raise BadLine(line, f"YAML reads {shown(tag)} as a tag. {_QUOTE_IT}")

        weight_before = self._weight
        self._weigh(1, line)
        if isinstance(event, yaml.ScalarEvent):
            self._weigh(len(event.value) // 100, line)
            node = Node(line, _scalar(event, line, may_be_null))
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(line, [self._node(item, depth + 1) for item in self._until_the_end()])
        else:
            node = Node(line, self._mapping(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = (node, self._weight - weight_before)
        return node

    def _until_the_end(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, tuple[str, Node]] = {}  # by folded key
        merged: dict[str, tuple[str, Node]] = {}
        for event in self._until_the_end():
            key = self._node(event, depth)
            if not isinstance(key.value, str):
                raise BadLine(key.line, "a key must be a name. Is this a template left unfilled?")
            value = replace(self._node(next(self._events), depth, may_be_null=True), line=key.line)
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

    def _alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self._anchors:
            raise BadLine(line, f"no anchor &{name[:40]} ends before this alias. {_QUOTE_IT}")
        node, weight = self._anchors[name]
        self._weigh(weight, line)
        if depth + node.height > _MAX_DEPTH:
            raise BadLine(
                line,
                "with its aliases expanded, this is nested deeper than any policy. "
                "Remove the aliases of aliases.",
            )
        return node

    def _weigh(self, weight: int, line: int) -> None:
        self._weight += weight
        if self._weight > _MAX_WEIGHT:
            raise BadLine(
                line,
                f"with its aliases expanded, the file has more than {_MAX_WEIGHT:,} values, "
                "which no policy needs. Remove the aliases of aliases, or check the path.",
            )


def _inherited(source: Node) -> dict[str, tuple[str, Node]]:
    """The keys that `<<` brings in. The first mapping that has a key wins."""
    keys: dict[str, tuple[str, Node]] = {}
    for mapping in source.value if isinstance(source.value, list) else [source]:
        if not isinstance(mapping.value, dict):
            raise BadLine(source.line, "'<<' merges mappings only. Give it an alias of one.")
        keys = {fold(key): (key, value) for key, value in mapping.value.items()} | keys
    return keys


def _scalar(event: yaml.ScalarEvent, line: int, may_be_null: bool) -> str:
    # JSON writes a character above U+FFFF as two escapes, which PyYAML leaves apart.
    text: str = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if UNDECODABLE in text:
        raise BadLine(line, f"{shown(text)} is not valid UTF-8. Save the file as UTF-8.")
    if event.style or event.tag == "tag:yaml.org,2002:str":
        return text
    if text.startswith(tuple("\u2018\u2019\u201c\u201d\u201e")):
        raise BadLine(line, f"{shown(text)} is in typographic quotes. Use straight ones.")
    return "" if may_be_null and text in _NULLS else Unquoted(text)


def _bad_syntax(error: yaml.MarkedYAMLError, text: str) -> BadLine:
    problem, context = error.problem or "", error.context or ""
    # The parser notices an unclosed quote or bracket far below it, so point to where it opened.
    is_unclosed = "simple key" in context or "end of stream" in problem or "stream end" in problem
    mark = (is_unclosed and error.context_mark) or error.problem_mark
    line = min(mark.line if mark else 0, text.rstrip("\n").count("\n")) + 1
    if "escape" in problem:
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
