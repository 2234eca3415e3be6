"""Pure: finds the error at the end of a worker's output, among all else that it printed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

from elastic_agent.diagnosis import signatures

_MAX_TEXT = 256 * 1024
_MAX_LINE = 4096
# How many unrecognized lines may follow the error of a worker that has died.
_AFTER_TRACEBACK = 8
_AFTER_MESSAGE = 2
_MAX_MESSAGE_LINES = 40

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")
_LINE_END = re.compile(r"\r{1,2}\n")  # A terminal adds a carriage return to each newline.
_RANK = re.compile(r"\[rank[0-9]+\]: ?")
_GROUP_MARGIN = re.compile(r"^ {2,}(\| ?|\+ (?=Exception Group))")
_HEADER = re.compile(r"(Exception Group |Original )?Traceback \(most recent call last\):$")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct")
_OUTERMOST_FRAME = re.compile(r'File ".*", line [0-9]+, in (<module>|_run_module_as_main)$')
_NOT_FATAL = re.compile(r"Exception (ignored|in thread)|Error in atexit|--- Logging error")
_LOGGED = re.compile(r"\b(ERROR|CRITICAL)\b")
_NATIVE = re.compile(r"\[[EF][0-9 ]|terminate called|Fatal Python error|what\(\):|.*\bNCCL WARN\b")
_HANDLED = re.compile(
    r"^\[W[0-9 ]|^W[0-9]{4} |Warning: |\b(DEBUG|INFO)\b"
    r"|(?i:(?<!NCCL )\bwarn(ing)?\b"
    r"|\b(retrying|will retry|ignoring|recovered|handled|continuing)\b)"
)
_PROGRESS = re.compile(
    r"(?i)(^|[]|:-] ?|^rank \d+ )(global.)?(step|epoch|iter|iteration|batch)\b[ :=#\[]*[0-9]"
    r"|\bloss\b[ :='\"]+[0-9]"
)
_PROGRESS_BAR = re.compile(r"[0-9]%\||[0-9](it/s|s/it)\b")
# The figures with which tqdm ends a bar, such as "[00:03<00:10, 1.2it/s, loss=2]".
_BAR_FIGURES = re.compile(r"\[([0-9:<?]{5,20}, +)?[0-9.?]{1,12} ?(\w+/s|s/\w+)(, [^]]*)?\]")
_BAR_DRAWING = re.compile(r"[0-9]%\||[━█]{3}|\[=*>[ .]*\]")
# A progress bar leaves its line open, so a traceback may begin in the middle of one.
_END_OF_BAR = re.compile(r"(?<=[]|])(?=(?:\[rank[0-9]+\]: )?Traceback \(most)")
# What Python, C++, glibc and signal handlers print as a process dies.
_FATAL = re.compile(
    r"(?i)(?<!non-)\bfatal\b|^\[F[0-9 ]|terminate called|\bpanicked at\b|segmentation fault"
    r"|bus error|illegal instruction|double free|stack smashing|^corrupted (size|double-linked)"
    r"|^(free|malloc|realloc|munmap_chunk)\(\): "
)
_ERROR = re.compile(r"(?i)error|exception|fail|fatal|abort|terminat|what\(\)|timeout|NCCL WARN")
# The time, node and rank in a line of our own library. Neither we nor a rule must match on these.
_NOTICE_PREFIX = re.compile(r"\[resilient [0-9]{4}-[^]]*\] ")
_NOTICE = "[resilient] "
# What libraries print after an error, and on the way out.
_NOISE = re.compile(
    r"\s*$|frame #[0-9]|Exception raised from |C\+\+ CapturedTraceback|#[0-9]+ \S| *\+-[-+]"
    r"|CUDA kernel errors might be|For debugging consider|Compile with `TORCH_USE_CUDA_DSA"
    r"|Search for `cudaError|Device-side assertion|wandb: |Last error:|.*\bNCCL INFO\b"
    r"|\[W[0-9 ]|.*CUDA warning: |.*destroy_process_group\(\) was not called|.*resource_tracker"
    r"|nanobind: | - (leaked |\.\.\. skipped)|See https://nanobind"
    r"|.*\(core dumped\)|Aborted$|Killed$|Extension modules: |(Current t|T)hread 0x"
)


class Line(NamedTuple):
    text: str
    ranked: bool  # the line began with `[rank3]: `, as torch prints an uncaught exception
    is_bar: bool = False  # a progress bar, or other text that is redrawn in place


@dataclass(frozen=True)
class Error:
    """A traceback, or lines that read like an error."""

    messages: tuple[tuple[str, ...], ...]  # one for each exception of a chain, oldest first
    text: str
    is_traceback: bool = False
    is_certain: bool = False  # the exception is known to be uncaught
    aftermath: tuple[str, ...] = ()  # the lines after the error, except warnings
    prelude: tuple[str, ...] = ()  # errors that C++ code printed just before the error

    @property
    def is_fatal_message(self) -> bool:
        return any(_FATAL.search(line) for message in self.messages for line in message)


def lines_of(output: str) -> list[Line]:
    """Split the end of `output` into lines, without colours and rank prefixes."""
    lines = []
    plain = _NOTICE_PREFIX.sub(_NOTICE, _ESCAPE.sub("", output[-_MAX_TEXT:]))
    follows_return = False
    for raw in _LINE_END.sub("\n", plain).splitlines(keepends=True):
        content = raw.splitlines()[0]
        # A carriage return begins a redraw. Text that ends in a newline is there to stay.
        is_redrawn = raw.endswith("\r") or (follows_return and raw == content)
        follows_return = raw.endswith("\r")
        for part in _split_after_bar(content):
            rank = _RANK.match(part)
            text = _GROUP_MARGIN.sub("", part[rank.end() if rank else 0 :][:_MAX_LINE]).rstrip()
            is_bar = is_redrawn or _BAR_DRAWING.search(text) or _BAR_FIGURES.search(text)
            lines.append(Line(text, ranked=bool(rank), is_bar=bool(is_bar and not rank)))
    return lines


def _split_after_bar(line: str) -> list[str]:
    """Separate a progress bar from a message that was printed onto the end of its line."""
    figures = _BAR_FIGURES.search(line[:_MAX_LINE])
    if figures and (rest := line[figures.end() :].strip()):
        return [line[: figures.end()], rest]
    return _END_OF_BAR.split(line)


def last_words(lines: Sequence[Line]) -> list[Line]:
    """Return the lines after the last sign of normal work, such as the text of `sys.exit`."""
    lines = [line for line in _without_ignored_exceptions(lines) if not _NOISE.match(line.text)]
    if lines and lines[-1].is_bar and any(line.is_bar for line in lines[:-1]):
        lines.pop()  # tqdm draws an open bar once more while Python exits.
    start = 0
    for index, line in enumerate(lines):
        is_routine = line.is_bar or line.text.startswith(_NOTICE) or _PROGRESS.search(line.text)
        # Python indents the source line that it quotes under a warning.
        is_quote = index == start > 0 and line.text.startswith(" ")
        if is_routine or is_quote or _HANDLED.search(line.text):
            start = index + 1
    return lines[start:]


def joined(lines: Sequence[Line]) -> str:
    return "\n".join(line.text for line in lines).strip("\n")


def recorded_error(recorded: str) -> Error | None:
    """Parse the traceback that torch's `@record` wrote."""
    lines = [Line(line.text, ranked=True) for line in lines_of(recorded)]
    if not joined(lines):
        return None
    start = _start_of_last_traceback(lines)
    messages = () if start is None else _read_traceback(lines, start)[0]
    # A syntax error has no header. Its place and its source are indented, as frames are.
    texts = [line.text for line in lines if line.text]
    messages = messages or (tuple(dropwhile(lambda text: text[0] == " ", texts)) or tuple(texts),)
    return Error(messages, joined(lines), is_traceback=True, is_certain=True)


def last_error(lines: Sequence[Line], *, died_of_error: bool) -> Error | None:
    """Return the error that the output ends in, or None if the worker carried on after it.

    A doubtful error counts as handled, unless the exit status shows that the worker
    `died_of_error`.
    """
    lines = _without_ignored_exceptions(lines)
    start = _start_of_last_traceback(lines)
    if start is None:
        return _last_message(lines, died_of_error)
    messages, end = _read_traceback(lines, start)
    after = [line.text for line in lines[end:]]
    if messages and _is_final_error(lines, start, messages[-1], after, died_of_error):
        return Error(
            messages,
            _without_bars(lines[start:end], keep=[message[0] for message in messages]),
            is_traceback=True,
            is_certain=lines[start].ranked,
            aftermath=tuple(text for text in after if not _HANDLED.search(text)),
            prelude=_native_errors(lines[:start]),
        )
    return _last_message(lines[end:], died_of_error)


def _without_bars(lines: Sequence[Line], keep: Sequence[str]) -> str:
    return joined([line for line in lines if not line.is_bar or line.text.strip() in keep])


def _is_final_error(
    lines: Sequence[Line], start: int, message: Sequence[str], after: list[str], died: bool
) -> bool:
    rest = [text for text in (*message[1:], *after) if not _NOISE.match(text)]
    if any(_PROGRESS.search(t) and not _PROGRESS_BAR.search(t) for t in rest if t[0] != " "):
        return False
    if lines[start].ranked:
        return True
    unknown = [text for text in rest if not (text[0].isspace() or _ERROR.search(text))]
    # A traceback has the outermost frame only if nothing caught its exception on the way.
    reaches_the_top = any(_OUTERMOST_FRAME.search(line.text) for line in lines[start:])
    if died and reaches_the_top:
        return len(unknown) <= _AFTER_TRACEBACK
    above = lines[start - 1].text if start and "INFO" not in lines[start - 1].text else ""
    if any(map(_HANDLED.search, [above, *rest])):
        return False
    if died:  # The script logged the exception, and then exited.
        return len(unknown) <= _AFTER_MESSAGE
    went_on = unknown or any(map(_PROGRESS_BAR.search, rest))
    return reaches_the_top and not went_on and not _LOGGED.search(above)


def _native_errors(lines: Sequence[Line]) -> tuple[str, ...]:
    error = _last_message(lines, died=False)
    return tuple(filter(_NATIVE.match, error.messages[0])) if error else ()


def _without_ignored_exceptions(lines: Sequence[Line]) -> list[Line]:
    """Drop the tracebacks of threads, destructors and exit hooks, which end no process."""
    kept, index = [], 0
    while index < len(lines):
        if not _NOT_FATAL.match(lines[index].text):
            kept.append(lines[index])
            index += 1
            continue
        index += 1
        if index < len(lines) and _HEADER.match(lines[index].text):
            index = _end_of_frames(lines, index) + 1
    return kept


def _end_of_frames(lines: Sequence[Line], header: int) -> int:
    after = range(header + 1, len(lines))
    return next((i for i in after if lines[i].text[:1] not in ("", " ")), len(lines))


def _start_of_last_traceback(lines: Sequence[Line]) -> int | None:
    """Return the index of the first "Traceback" header in the last chain of exceptions."""
    start, is_linked = None, False
    for index, text in enumerate(line.text for line in lines):
        if _HEADER.match(text):
            if start is None or not (is_linked or text.startswith("Original")):
                start = index
            is_linked = False
        elif _CHAINED.match(text):
            is_linked = True
    return start


def _read_traceback(lines: Sequence[Line], start: int) -> tuple[tuple[tuple[str, ...], ...], int]:
    """Return the messages of the chain at `start`, without source lines, and the chain's end."""
    headers = [i for i in range(start, len(lines)) if _HEADER.match(lines[i].text)]
    messages: list[tuple[str, ...]] = []
    end = start
    for header, limit in zip(headers, [*headers[1:], len(lines)], strict=True):
        first = _end_of_frames(lines, header)
        if first >= limit:
            continue
        end = first + 1
        while end < limit and _continues(lines[end], lines[header].ranked):
            end += 1
        message = tuple(line.text for line in lines[first:end] if line.text)
        if messages and lines[header].text.startswith("Original"):
            messages.pop()  # Drop a data loader's wrapper around the real exception.
        messages.append(message)
    return tuple(messages), end


def _continues(line: Line, ranked: bool) -> bool:
    if _CHAINED.match(line.text) or _NATIVE.match(line.text) or line.text.startswith("[W"):
        return False
    return line.ranked if ranked else not _HANDLED.search(line.text)


def _last_message(lines: Sequence[Line], died: bool) -> Error | None:
    """Return the error lines at the very end, as from C++ code or a script's own `print`."""
    found: list[str] = []
    first, lines_to_skip = len(lines), _AFTER_MESSAGE if died else 0
    for index in reversed(range(len(lines))):
        text = lines[index].text
        if _NOISE.match(text) or text.startswith("  File "):
            continue
        if _is_error(lines[index]):
            found.insert(0, text.strip())
            first = index
        elif lines_to_skip and not _PROGRESS.search(text):
            lines_to_skip -= 1
        else:
            break
        if len(found) == _MAX_MESSAGE_LINES:
            break
    if not found:
        # CUDA warnings repeat an error that has killed the context, and can crowd out its message.
        found = [line.text for line in lines[-3:] if died and "CUDA warning: " in line.text]
        first = max(len(lines) - 3, 0)
    return Error((tuple(found),), _without_bars(lines[first:], keep=found)) if found else None


def _is_error(line: Line) -> bool:
    if _HANDLED.search(line.text) or line.text.startswith(_NOTICE):
        return False
    # A bar may count "errors" or "failed" items, but a signature is trusted wherever it stands.
    reads_like_one = not line.is_bar and (_ERROR.search(line.text) or _FATAL.search(line.text))
    return bool(reads_like_one or signatures.find([line.text]))
