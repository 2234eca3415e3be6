"""Pure: from a file's bytes, however they were saved, to text that a YAML parser can take."""

import codecs
import re

from elastic_agent.policy.mistakes import BadLine

# Stands for a byte that is not UTF-8. It does no harm in a comment.
UNDECODABLE = "\ufffd"

_MARKS = (  # UTF-32 first, as its little-endian mark begins like that of UTF-16
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# With no mark, the zero bytes around the first characters, which are ASCII, give it away.
_UNMARKED = {"0x0x": "utf-16-be", "x0x0": "utf-16-le", "000x": "utf-32-be", "x000": "utf-32-le"}
_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# Web pages and chat programs put no-break spaces where YAML's structure needs plain ones.
_LAYOUT = re.compile(r"(?m)^[- \xa0]*(\w+:[ \xa0]+)?")
_FENCE = re.compile(r"(?m)^```\w* *$")  # pasted along from Markdown


def decode(data: bytes) -> str:
    text = data.decode(_encoding_of(data), errors="replace")
    text = re.sub("\r{1,2}\n|\r", "\n", text.rstrip("\x1a"))
    text = re.sub("(?m)^\ufeff+", "", text)  # Files that were joined have a mark at each seam.
    if control := _CONTROL.search(text):
        raise BadLine(
            text.count("\n", 0, control.start()) + 1,
            f"the character U+{ord(control[0]):04X} is not text. "
            "Remove it, or save the file as plain text in UTF-8.",
        )
    return _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), _FENCE.sub("", text))


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    zeros = "".join("x" if byte else "0" for byte in data[:4])
    return _UNMARKED.get(zeros, "utf-8")
