"""Write one HTML page on a saved prior: verdicts, a comparison, pictures and a summary.

A saved prior holds no data, so give its training table too. The checks and the comparison repeat
the fit, unless --held-out gives other tasks to judge it on.

  pyro-pacoh report prior.pacoh sleep.csv --out report.html
"""

import argparse
import sys

from ..errors import InputError, warn
from .arguments import add_prior_and_table, check_output, count_or_fraction, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prior_and_table(parser, "the training tasks", optional=True)
    add = parser.add_argument
    add("--held-out", metavar="TABLE", type=path, help="other tasks, to judge the fit on")
    add("--folds", type=int, help="cross-validate the comparison (default: 3 for under 24 tasks)")
    add(
        "--context-size",
        metavar="SIZE",
        type=count_or_fraction,
        help="context points in each held-out task, as a count or a fraction (default: 0.5)",
    )
    add("--by", default="random", help="which, as in evaluate (default: random)")
    add("--names", action="store_true", help="show the labels of tasks (default: name none)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--out", metavar="FILE", type=path, default="report.html", help="(default: report.html)")


def run(args: argparse.Namespace) -> None:
    from ..api.entry import load
    from ..reporting.page import report
    from .tables import read_tasks

    check_output(args.out, "report", args.prior, *filter(None, (args.table, args.held_out)))
    posterior = load(args.prior)
    tasks, held_out = (
        table and read_tasks(args, posterior.schema, table) for table in (args.table, args.held_out)
    )
    if held_out and posterior.training.is_of(posterior.conformed(held_out), in_any_order=True):
        raise InputError(f"{args.held_out.name} is the training table. Give it without --held-out.")
    if tasks and not held_out and not posterior.training.is_of(posterior.conformed(tasks), True):
        warn(f"{args.table.name} is not the training table, so its tasks count as held out.")
        tasks, held_out = None, tasks
    diagnosis = report(
        posterior,
        args.out,
        tasks,
        held_out=held_out,
        folds=args.folds,
        context_size=args.context_size,
        by=args.by,
        names=args.names,
        seed=args.seed,
        progress=sys.stderr.isatty(),
    )
    print(f"{diagnosis}\n\nSaved the report to {args.out}.")
