"""Options that several commands share."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from ..errors import InputError

_READER_OPTIONS: dict[str, dict[str, Any]] = {
    "sep": {"metavar": "CHAR", "help": "the separator, or 'tab'"},
    "decimal": {"metavar": "MARK", "help": "the decimal mark, '.' or ','"},
    "dates": {"metavar": "ORDER", "help": "dmy, mdy, ymd, or a pattern such as %%d.%%m.%%y"},
    "encoding": {"metavar": "NAME", "help": "such as cp1251"},
    "sheet": {"metavar": "NAME", "help": "the sheet of a workbook"},
    "categorical": {
        "metavar": "COLUMN",
        "nargs": "+",
        "action": "extend",
        "help": "columns that hold categories, though they look like numbers",
    },
    "missing": {
        "metavar": "TEXT",
        "nargs": "+",
        "action": "extend",
        "help": "further marks of a missing value, such as -999",
    },
}


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_table(parser: argparse.ArgumentParser, what: str, optional: bool = False) -> None:
    """The argument `table`, and the options for reading it."""
    text = f"{what}: CSV, TSV, .xlsx or Parquet"
    parser.add_argument("table", type=path, nargs="?" if optional else None, help=text)
    group = parser.add_argument_group("reading the table (needed only if an error asks for it)")
    for name, settings in _READER_OPTIONS.items():
        group.add_argument(f"--{name}", **settings)
    group.add_argument(
        "--drop-missing", action="store_true", help="leave out rows that lack a value"
    )


def add_prior_and_table(parser: argparse.ArgumentParser, what: str, optional: bool = False) -> None:
    """The arguments of a command that applies a saved prior to a table."""
    parser.add_argument("prior", type=path, help="a file written by fit")
    add_table(parser, what, optional)
    parser.add_argument(
        "--task",
        metavar="COLUMN",
        action="append",
        help="the column or columns of labels (default: as in the fit)",
    )


def add_level(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--level", type=probability, default=0.9, help="probability of the interval (default: 0.9)"
    )


def reader_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _READER_OPTIONS}


def with_flags(message: str, args: argparse.Namespace) -> str:
    """Respell the cure that a message names: decimal=',' becomes --decimal ','."""

    def flag(match: re.Match[str]) -> str:
        name, quoted = match.groups()
        if name not in vars(args):
            return match[0]
        return f"--{name.replace('_', '-')} {quoted or ''}".rstrip()

    if "drop_missing" in vars(args):
        message = message.replace(
            ", leave out such rows, or fit to tasks made with keep_missing=True",
            ", pass --drop-missing to leave out such rows, or fit again with --keep-missing",
        )
    return re.sub(r"""(?<= )([a-z_]+)=(?:True|('[^']*'|"[^"]*")|(?=[ .,]|$))""", flag, message)


def count_or_fraction(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def check_output(out: Path | None, kind: str, *inputs: Path) -> None:
    """Refuse, before the work is done, a file that cannot or must not be written as a `kind`."""
    from ..tasks.files import kind_of

    if out is None:
        return
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if not out.parent.is_dir():
        raise InputError(f"There is no folder {out.parent}. Create it, or give another --out.")
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise InputError(f"You may not write to {out}. Give another --out.")
    if out.is_file() and any(source.exists() and out.samefile(source) for source in inputs):
        raise InputError(f"{out} is an input, and would be overwritten. Give another --out.")
    if out.is_file() and out.stat().st_size and (found := kind_of(out)) != kind:
        raise InputError(
            f"{out} is {f'a {found}' if found else f'not a {kind}'}, and would be replaced by a "
            f"{kind}. Give another --out, or delete it first."
        )


def probability(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must lie between 0 and 1, such as 0.9, not {text}")
