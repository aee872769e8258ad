"""Finding the header below a title: it is the first row that holds the names asked for."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from ..names import fold

MAX_TITLE_ROWS = 500


def best_header(rows: Iterable[Sequence[Any]], names: Sequence[str]) -> tuple[int, int, int]:
    """The likeliest header, as (names that it holds, cells that it fills, its position).

    Where no row holds every name, the best one still tells the user which columns there are.
    """
    wanted = set(map(fold, names))
    best = (0, 0, 0)
    for position, row in enumerate(islice(rows, MAX_TITLE_ROWS)):
        cells = [fold(cell) for cell in row if not is_blank(cell)]
        score = len(wanted.intersection(cells)), len(cells)
        if score > best[:2]:
            best = (*score, position)
        if score[0] == len(wanted):
            break
    return best


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
