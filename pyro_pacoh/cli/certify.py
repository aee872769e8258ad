"""Give a guarantee for a saved prior, from tasks that it was not fitted to.

Choose the loss before looking at the tasks. By default it is a miss of the 90% interval, or for
classes a wrong class.

  pyro-pacoh certify prior.pacoh test.csv --training train.csv --context-size 5 --tolerance 0.5
"""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from .arguments import add_prior_and_table, count_or_fraction, path, probability, reader_options

if TYPE_CHECKING:
    from ..tasks import Schema, Tasks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prior_and_table(parser, "the fresh tasks")
    add = parser.add_argument_group("the loss (one of)").add_mutually_exclusive_group().add_argument
    add("--tolerance", metavar="ERROR", type=float, help="predictions off by more than this")
    add("--interval", metavar="LEVEL", type=probability, help="misses of this interval")
    add("--squared-error", metavar="LARGEST", type=float, help="clipped at this size of error")
    add("--log-loss", metavar=("LOW", "HIGH"), type=float, nargs=2, help="clipped to this range")
    add = parser.add_argument
    add("--delta", type=probability, default=0.05, help="the chance of failure (default: 0.05)")
    add("--on", choices=["fresh", "training"], help="what the table holds (default: fresh)")
    add("--inequality", choices=["betting", "kl"], help="for fresh tasks (default: betting)")
    add_use(parser)


def add_use(parser: argparse.ArgumentParser) -> None:
    """The options that say how the table's tasks stand for later ones."""
    add = parser.add_argument
    add(
        "--context-size",
        metavar="SIZE",
        type=count_or_fraction,
        help="known points of a new task, as a count or a fraction (default: 0.5)",
    )
    add("--by", help="which, as in evaluate (default: random)")
    add("--cluster", metavar="COLUMN", help="what is independent, such as hospitals, if not tasks")
    add("--seed", type=int, default=0, help="of the random split (default: 0)")
    add = (
        parser.add_argument_group(
            "that the tasks are fresh (one of; a saved prior holds nothing of its own)"
        )
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--training", metavar="TABLE", type=path, help="the training tasks, to check against")
    add("--assume-fresh", action="store_true", help="you know that the fit has not seen them")


def read_fresh(args: argparse.Namespace, schema: "Schema") -> tuple["Tasks", dict[str, Any]]:
    """The table's tasks, and the options of `add_use` as the library takes them."""
    from ..tasks.files import read_table
    from ..tasks.levels import labels_of
    from ..tasks.names import column, matches
    from .tables import read_tasks, task_columns

    tasks, cluster = read_tasks(args, schema), args.cluster
    held = *(c.name for c in (*schema.pooled, *schema.covariates)), *tasks.schema.key_columns
    if cluster and not matches(cluster, held):
        key = task_columns(args, schema)
        others = [name for name in (*key[1:], cluster) if not matches(name, key[:1])]
        kinds = dict.fromkeys(others, "category")
        frame = read_table(args.table, key[0], kinds, **reader_options(args)).values
        cluster = column(frame, cluster).set_axis(labels_of(frame, key).to_numpy())
    options = {name: getattr(args, name) for name in ("context_size", "by", "assume_fresh", "seed")}
    options["training"] = args.training and read_tasks(args, schema, args.training)
    return tasks, options | {"cluster": cluster, "progress": sys.stderr.isatty()}


def run(args: argparse.Namespace) -> None:
    from .. import bounds
    from ..api.entry import load

    loss = None
    if args.tolerance is not None:
        loss = bounds.error_beyond(args.tolerance)
    elif args.interval is not None:
        loss = bounds.interval_miss(args.interval)
    elif args.squared_error is not None:
        loss = bounds.clipped_squared_error(args.squared_error)
    elif args.log_loss is not None:
        loss = bounds.clipped_log_loss(*args.log_loss)
    posterior = load(args.prior)
    tasks, options = read_fresh(args, posterior.schema)
    options |= {"delta": args.delta, "on": args.on, "inequality": args.inequality}
    print(posterior.certify(tasks, loss=loss, **options))
