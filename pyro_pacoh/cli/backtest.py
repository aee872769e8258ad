"""Try a model's forecasts on a table's own past, beside a naive forecast.

At each of several origins the model is fitted to the rows up to then, and forecasts each task's
next rows. --time names the input that is time. The naive forecast repeats a task's last value.

  pyro-pacoh backtest sales.csv --task shop --x month --y sales --time month --horizon 6
"""

import argparse
from dataclasses import replace

from ..errors import InputError
from .arguments import add_level, add_table, check_output, path
from .models import add_model, build_model
from .training import add_columns, add_settings, fit_settings, table_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table(parser, "the tasks")
    add_columns(parser)
    add = parser.add_argument
    add(
        "--horizon",
        type=lambda text: int(text) if text.isdigit() else text,
        help="how far each fit forecasts: a number of the table's different times, or for dates a "
        "length such as 28D (default: the forecasts cover the later half of the times)",
    )
    add("--folds", type=int, default=5, help="the number of origins (default: 5)")
    add("--out", metavar="FILE", type=path, help="a table of the scores, by origin and task")
    add_level(parser)
    add_model(parser)
    add_settings(parser)
    parser.set_defaults(by=None, checkpoint=False, seed=0)


def run(args: argparse.Namespace) -> None:
    import pyro_pacoh as pacoh

    from ..tasks.files import write_table

    check_output(args.out, "table", args.table)
    if not args.time:
        raise InputError("A backtest needs a time. Name that input with --time.")
    # Any model is backtested in time, though only Auto has a setting for it.
    model = build_model(argparse.Namespace(**vars(args) | {"time": None}))
    if isinstance(model, pacoh.Auto):
        model = replace(model, time=args.time)
    tasks = pacoh.Tasks.read(args.table, **table_options(args))
    print(tasks, flush=True)
    scores = pacoh.cross_validate(
        model,
        tasks,
        time=args.time,
        horizon=args.horizon,
        folds=args.folds,
        level=args.level,
        progress=not args.quiet,
        **fit_settings(args),
    )
    print(scores)
    if args.out:
        write_table(scores.per_task.reset_index(), args.out)
        print(f"Saved the scores to {args.out}.")
