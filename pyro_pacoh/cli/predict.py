"""Predict for new tasks with a saved prior.

The table has the columns of the fit. A row with a target is context for its task, and a row with
an empty target is predicted. The output has those rows, in order and with all their columns,
followed by the prediction.

  pyro-pacoh predict prior.pacoh new.csv --out predictions.csv
  pyro-pacoh predict prior.pacoh wanted.csv --context known.csv --draws 1000
"""

import argparse
import sys
import warnings
from typing import TYPE_CHECKING, Any

from ..errors import InputError, PacohWarning, warn
from .arguments import add_level, add_prior_and_table, check_output, path, probability

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prior_and_table(parser, "the new tasks")
    add = parser.add_argument
    add("--out", metavar="FILE", type=path, help=".csv, .tsv, .xlsx or .parquet (default: print)")
    add(
        "--context",
        metavar="TABLE",
        type=path,
        help="the rows with a target, given apart; then all rows of the table are predicted",
    )
    add("--all-rows", action="store_true", help="keep the context rows in the output")
    add("--cold-start", action="store_true", help="tasks without context are new ones")
    add("--draws", metavar="COUNT", type=int, help="add joint draws of all rows, a column each")
    add("--seed", type=int, default=0, help="of the draws (default: 0)")
    add_level(parser)
    add(
        "--shift-level",
        metavar="LEVEL",
        type=probability,
        default=0.05,
        help="the share of ordinary tasks that may be flagged, if the prior has reference scores "
        "(default: 0.05)",
    )


def run(args: argparse.Namespace) -> None:
    import pandas as pd

    from ..api.entry import load
    from ..tasks.files.writing import to_text, write_table
    from ..tasks.levels import keys, labels_of
    from ..tasks.names import counted, fold, holds, listing
    from .tables import read_episodes, task_columns

    check_output(args.out, "table", args.prior, *filter(None, (args.table, args.context)))
    posterior = load(args.prior)
    schema = posterior.schema
    table, context, queries = read_episodes(args, schema)
    if not len(queries):
        raise InputError(
            f"Every row of {args.table.name} has a value in {listing(schema.y_columns)}, so none "
            "is left to predict. Add rows with an empty target, or score these with evaluate."
        )
    if not args.context and not any(holds(table.cells, (name,)) for name in schema.y_columns):
        warn(
            f"There is no column {listing(schema.y_columns)}, so the predictions use the prior "
            "alone."
        )

    task = task_columns(args, schema)
    # An empty context would ask for a cold start.
    rows = (queries, context) if args.context else (pd.concat([queries, context]).sort_index(),)
    options = {"task": task, "cold_start": args.cold_start}
    results = posterior.predict(*rows, level=args.level, **options)
    if "labels" in results:
        results["labels"] = ["|".join(map(str, labels)) for labels in results["labels"]]
    known, asked = (keys(labels_of(rows, task).to_numpy()) for rows in (context, queries))
    if posterior.has_reference:
        shift = _shift(posterior, queries, context, task, args.shift_level).loc[asked]
        results = results.assign(shift_p=shift["p_value"].array, shifted=shift["shifted"].array)
    if args.draws is not None:
        draws = posterior.draws(*rows, count=args.draws, seed=args.seed, **options)
        names = [f"{c[0]}_draw_{c[1]}" if schema.y_shape else f"draw_{c}" for c in draws]
        results = pd.concat([results, draws.set_axis(names, axis=1)], axis=1)
    while set(map(fold, results.columns)) & set(map(fold, table.cells.columns)):
        results = results.add_prefix("predicted_")
    cells = table.cells if args.all_rows else table.cells.loc[results.index]
    output = pd.concat([cells, results], axis=1).reset_index(drop=True)

    if args.out is None:
        sys.stdout.write(to_text(output, table.sep, table.decimal))
    else:
        write_table(output, args.out, table.sep, table.decimal)
    alone = len(asked.difference(known))
    print(
        f"Predicted {counted(len(results), 'row')} of {counted(asked.nunique(), 'task')} from "
        f"{counted(len(context), 'context row')}"
        f"{f'; {alone:,} of the tasks had none' if alone else ''}."
        + (f" Saved to {args.out}." if args.out else ""),
        file=sys.stdout if args.out else sys.stderr,
    )


def _shift(
    posterior: Any, queries: "pd.DataFrame", context: "pd.DataFrame", task: list[str], level: float
) -> "pd.DataFrame":
    """The shift check of each task that has a query, by the key of its label."""
    from ..tasks.episodes import episodes_of
    from ..tasks.levels import keys
    from ..tasks.names import listing

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PacohWarning)  # the prediction has given them
        contexts = episodes_of(posterior.schema, queries, context, task).episodes.context
    shift = posterior.check_shift(contexts, level=level)
    if flagged := shift.index[shift["shifted"].fillna(False)].tolist():
        warn(f"Unlike the training tasks, so perhaps poorly predicted: {listing(flagged)}.")
    return shift.set_axis(keys(contexts.labels))
