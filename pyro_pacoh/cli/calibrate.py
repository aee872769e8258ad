"""Give a saved prior intervals that cover at their level, from tasks that it was not fitted to.

Say how new tasks will come: how many points are known, and which. For classes, predict then
gives sets of labels.

  pyro-pacoh calibrate prior.pacoh fresh.csv --training train.csv --context-size 5 --by day
"""

import argparse

from .arguments import add_prior_and_table, check_output, path
from .certify import add_use, read_fresh


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prior_and_table(parser, "the fresh tasks")
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=path,
        default="calibrated.pacoh",
        help="for the calibrated prior (default: calibrated.pacoh)",
    )
    add_use(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.entry import load

    check_output(args.out, "prior", args.prior, *filter(None, (args.table, args.training)))
    posterior = load(args.prior)
    tasks, options = read_fresh(args, posterior.schema)
    calibrated = posterior.calibrate(tasks, **options)
    calibrated.save(args.out)
    print(f"{calibrated.calibration}\nSaved the calibrated prior to {args.out}.")
