"""Groups the memory of many tensors into batches that are each copied with one call.

A batch holds addresses and no tensors, so it can be reused without keeping the script's memory.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

MOST_PIECES = 1024  # what one system call can write


class Piece(NamedTuple):
    address: int
    size: int  # in bytes


class Batch(NamedTuple):
    """Pieces of memory that go one after the other into a buffer."""

    offset: int  # in the buffer
    size: int
    pieces: list[Piece]


def batches_of(tensors: Iterable[tuple[int, Piece]], padding: int, most_bytes: int) -> list[Batch]:
    """`tensors` are neighbours in a buffer, in order, each with its offset there.

    The gaps that align them are filled from the address `padding`.
    """
    batches: list[Batch] = []
    for offset, (address, size) in _with_gaps(tensors, padding):
        end = offset + size
        while offset < end:
            last = batches[-1] if batches else None
            if not last or last.size == most_bytes or len(last.pieces) == MOST_PIECES:
                batches.append(last := Batch(offset, 0, []))
            taken = min(end - offset, most_bytes - last.size)
            last.pieces.append(Piece(address, taken))
            batches[-1] = last._replace(size=last.size + taken)
            offset, address = offset + taken, address + taken
    return batches


def _with_gaps(tensors: Iterable[tuple[int, Piece]], padding: int) -> Iterator[tuple[int, Piece]]:
    end = None
    for offset, piece in tensors:
        if end is not None and offset > end:
            yield end, Piece(padding, offset - end)
        yield offset, piece
        end = offset + piece.size
