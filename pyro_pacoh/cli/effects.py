"""Print a saved prior's effects and variance components, in the data's units.

A linear model gives its coefficients, their spreads between tasks, and the noise. Any other gives
each input's average effect, and the shares of variance. A prior usually holds these; if it does
not, give its training table too.

  pyro-pacoh effects prior.pacoh --out effects.csv
"""

import argparse

from .arguments import add_level, add_prior_and_table, check_output, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prior_and_table(parser, "the training tasks", optional=True)
    add = parser.add_argument
    add("--average", action="store_true", help="average effects and shares for a linear model too")
    add("--out", metavar="FILE", type=path, help="also save them: .csv, .tsv, .xlsx or .parquet")
    add_level(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.entry import load
    from ..tasks.files import write_table
    from .tables import read_tasks

    check_output(args.out, "table", args.prior, *filter(None, [args.table]))
    posterior = load(args.prior)
    tasks = args.table and read_tasks(args, posterior.schema)
    effects = posterior.effects(args.level, tasks=tasks, average=args.average)
    print(effects.to_string(float_format="{:.4g}".format))
    print(f"\nlower and upper bound a {100 * args.level:g}% interval.")
    for note in effects.attrs["notes"][1:]:  # the first gives the level
        print(note)
    if args.out:
        write_table(effects.rename_axis("effect").reset_index(), args.out)
        print(f"Saved the effects to {args.out}.")
