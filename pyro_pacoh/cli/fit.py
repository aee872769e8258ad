"""Learn a prior from a table of many tasks, and save it.

The table has one row for each point. By default several models are fitted and combined. Ctrl-C
saves the fit so far, beside any finished prior at --out, and --resume goes on.

  pyro-pacoh fit sleep.csv --task Subject --x Days --y Reaction --out prior.pacoh
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

from ..errors import InputError, ReliabilityWarning
from .arguments import add_table, check_output, path, with_flags
from .models import OPTIONS, add_model, build_model
from .training import SETTINGS, add_columns, add_settings, fit_settings, table_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table(parser, "the training tasks")
    add_columns(parser)
    add = parser.add_argument
    add("--out", metavar="FILE", type=path, default="prior.pacoh", help="(default: prior.pacoh)")

    add = parser.add_argument_group("more data").add_argument
    add("--join", metavar="TABLE", nargs="+", type=path, default=[], help="further tables")
    add("--merge", action="store_true", help="a label in several tables is one task")
    add("--start-from", metavar="PRIOR", type=path, help="refit this prior, in fewer steps")

    add_model(parser)
    add = add_settings(parser).add_argument
    add("--checkpoint", action="store_true", help="save now and then, as Ctrl-C does")
    add("--resume", action="store_true", help="go on with the unfinished fit of --out")

    group = parser.add_argument_group("to let predict flag a task that is unlike these")
    add = group.add_mutually_exclusive_group().add_argument
    add("--shift-check", action="store_true", help="take reference scores from three more fits")
    add("--reference", metavar="TABLE", type=path, help="take them from these other tasks")
    group.add_argument(
        "--context-by",
        "--by",
        dest="by",
        help="which points a new task will have, also for auto: 'random', 'order' for the first "
        "rows, or an input's name for its smallest values",
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def run(args: argparse.Namespace) -> None:
    import pyro_pacoh as pacoh

    from ..posterior.storage import partial_path
    from ..posterior.training import digest
    from .tables import read_tasks

    check_output(args.out, "prior", *filter(None, (args.table, args.reference, *args.join)))
    settings = fit_settings(args)
    given = [name for name in (*OPTIONS, *SETTINGS) if getattr(args, name) is not None]
    if args.resume and (kept := given + ["start_from"] * bool(args.start_from)):
        raise InputError(f"A resumed fit keeps its settings. Leave out {_flag(kept[0])}.")
    if args.start_from and (kept := [name for name in given if name in (*OPTIONS, "method")]):
        raise InputError(f"A refit keeps its model and method. Leave out {_flag(kept[0])}.")
    if args.merge and not args.join:
        raise InputError("There is only one table. Give the others with --join.")
    options = table_options(args)
    tasks = pacoh.Tasks.read(args.table, **options)
    for table in args.join:
        tasks = tasks.join(pacoh.Tasks.read(table, **options), merge=args.merge)
    reference = args.reference and read_tasks(args, tasks.schema, args.reference)
    if reference and digest(reference) == digest(tasks):
        raise InputError("The reference is the training table. Give other tasks, or --shift-check.")
    tasks[:1].split_points(1, args.by or "random")  # refuse a wrong name before the fit
    print(tasks, flush=True)
    partial = partial_path(args.out)
    watch: dict[str, Any] = {
        "progress": not args.quiet,
        "checkpoint": partial if args.checkpoint else None,
    }
    if args.resume:
        posterior = _opened(partial if partial.exists() else args.out).resume(tasks, **watch)
    elif args.start_from:
        posterior = pacoh.load(args.start_from).refit(tasks, **settings, **watch)
    else:
        posterior = pacoh.fit(build_model(args), tasks, **settings, **watch)
    out = partial if posterior.interrupted else args.out
    posterior.save(out)
    print(f"{with_flags(str(posterior), args)}\n\nSaved the prior to {out}.")
    if posterior.interrupted:
        if out != args.out:
            print(f"The fit was interrupted, so {args.out} is as it was.")
        if not posterior.is_finished:
            print("To go on, give the same table, columns and --out with --resume.")
        raise KeyboardInterrupt
    if partial != args.out and (args.resume or args.checkpoint):
        partial.unlink(missing_ok=True)  # or --resume would take it for the later fit
    if reference or args.shift_check:
        posterior = posterior.with_tasks(tasks).with_reference(
            reference, by=args.by or "random", seed=posterior.seed, progress=not args.quiet
        )
        posterior.save(args.out)
        print("Added reference scores, so predict will flag a task that is unlike these.")


def _opened(path: Path) -> Any:
    from ..api.entry import load

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReliabilityWarning)  # that it never finished
        return load(path)
