"""Pure: from a file's bytes, however they were saved, to text that a YAML parser can take."""

import json
import re

from elastic_agent.policy.mistakes import BadLine

# Stands for a byte that is not UTF-8. It does no harm in a comment.
UNDECODABLE = "\ufffd"

_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# Web pages and chat programs put no-break spaces where YAML's structure needs plain ones.
_LAYOUT = re.compile(r"(?m)^[- \xa0]*(\w+:[ \xa0]+)?")
_FENCE = re.compile(r"(?m)^```\w* *$")  # pasted along from Markdown


def decode(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = re.sub("\r{1,2}\n|\r", "\n", text.rstrip("\x1a"))
    # Files that were concatenated have a byte order mark at the start of each part.
    text = re.sub("(?m)^\ufeff+", "", text)
    if control := _CONTROL.search(text):
        raise BadLine(
            text.count("\n", 0, control.start()) + 1,
            f"the character U+{ord(control[0]):04X} is not text. "
            "Remove it, or save the file as plain text in UTF-8.",
        )
    return _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), _FENCE.sub("", text))
