"""The command `pyro-pacoh`.

A command is a module named in `COMMANDS`. Its docstring is its help, `add_arguments(parser)`
declares its options, and `run(args)` does the work. Only `run` imports anything heavy, so that
`--help` answers at once.
"""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import PacohError, PacohWarning
from .arguments import with_flags

COMMANDS = (
    "demo",
    "fit",
    "predict",
    "effects",
    "evaluate",
    "backtest",
    "calibrate",
    "certify",
    "report",
)
INTERRUPTED = 130  # what a shell reports after Ctrl-C
_OBJECTS_BETWEEN_SWEEPS = 200_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    if argv is None:  # The process is ours. Sweeping the imports' objects would only slow it.
        gc.set_threshold(_OBJECTS_BETWEEN_SWEEPS)
        atexit.register(gc.freeze)
    parser = _parser()
    args = parser.parse_args(_with_key_parts(sys.argv[1:] if argv is None else argv))
    if args.command is None:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # λ and ± on an ASCII terminal

    def say(kind: str, message: object) -> None:
        print(f"{kind}: {with_flags(str(message), args)}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", PacohWarning)
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            args.run(args)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader of our output, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except PacohError as error:
        say("error", error)
        return 1
    except OSError as error:
        say("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pyro-pacoh",
        description="Learn a prior from many small data sets, and predict for a new one.",
    )
    parser.add_argument("--version", action="version", version=f"pyro-pacoh {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        text = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _with_key_parts(words: Sequence[str]) -> list[str]:
    """`--task shop item` as `--task shop --task item`. A file may follow the last column."""
    spelled: list[str] = []
    for word in words:
        place = os.path.expanduser(word)
        is_file = os.path.exists(place) and not os.path.isdir(place)
        if spelled[-2:-1] == ["--task"] and not word.startswith("-") and not is_file:
            spelled.append("--task")
        spelled.append(word)
    return spelled
