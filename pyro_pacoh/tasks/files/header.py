"""Finding the header below a title: it is the first row that holds the names asked for."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ..names import fold

MAX_TITLE_ROWS = 500
Place = TypeVar("Place")


class Header(NamedTuple, Generic[Place]):
    names: int  # how many of those asked for it holds
    filled: int  # its cells that are not blank
    place: Place


def best_header(rows: Iterable[tuple[Place, Sequence[Any]]], names: Sequence[str]) -> Header[Place]:
    """The likeliest header among one or more rows, each given with its place.

    Where no row holds every name, the best one still tells the user which columns there are.
    """
    wanted = set(map(fold, names))
    found = []
    for place, row in rows:
        cells = [fold(cell) for cell in row if not is_blank(cell)]
        found.append(Header(len(wanted.intersection(cells)), len(cells), place))
        if found[-1].names == len(wanted):
            break
    return max(found, key=lambda header: header[:2])


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
