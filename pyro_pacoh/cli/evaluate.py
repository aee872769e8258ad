"""Score a saved prior on tasks that it was not fitted to.

Each task is split into a context, which the prior adapts to, and the points that it predicts.

  pyro-pacoh evaluate prior.pacoh test.csv --context-size 3
"""

import argparse
import sys

from ..errors import warn
from .arguments import add_level, add_prior_and_table, check_output, count_or_fraction, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prior_and_table(parser, "the test tasks")
    add = parser.add_argument
    add(
        "--context-size",
        metavar="SIZE",
        type=count_or_fraction,
        help="context points in each task, as a count or a fraction (default: 0.5)",
    )
    add(
        "--by",
        default="random",
        help="which: 'random' (the default), 'order' for the first rows, or an input's name for "
        "its smallest values",
    )
    add("--seed", type=int, default=0, help="of the random split (default: 0)")
    add("--out", metavar="FILE", type=path, help="a table for each task's scores")
    add_level(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.entry import load
    from ..tasks.files import write_table
    from .tables import read_tasks

    check_output(args.out, "table", args.prior, args.table)
    posterior = load(args.prior)
    tasks = read_tasks(args, posterior.schema)
    scores = posterior.evaluate(
        tasks,
        context_size=args.context_size,
        by=args.by,
        level=args.level,
        seed=args.seed,
        progress=sys.stderr.isatty(),
    )
    if unscored := len(tasks) - len(scores.per_task):
        warn(f"{unscored:,} of {len(tasks):,} tasks have no point beyond their context to score.")
    print(scores)
    if args.out:
        write_table(scores.per_task.reset_index(), args.out)
        print(f"Saved each task's scores to {args.out}.")
