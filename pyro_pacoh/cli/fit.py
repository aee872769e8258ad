"""Learn a prior from a table of many tasks, and save it.

The table has one row for each point. Ctrl-C saves the steps so far, and --resume goes on.

  pyro-pacoh fit sleep.csv --task Subject --x Days --y Reaction --out prior.pacoh
"""

import argparse
from dataclasses import replace
from typing import Any

from ..errors import InputError
from .arguments import add_table, check_output, path, reader_options

MODELS = {"gp": "GP", "linear": "Linear", "bnn": "BNN"}
_SETTINGS = ("method", "steps", "lam", "beta", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table(parser, "the training tasks")
    several: dict[str, Any] = {"metavar": "COLUMN", "nargs": "+", "action": "extend"}
    add = parser.add_argument
    add("--task", metavar="COLUMN", required=True, help="the column that says whose row it is")
    add("--x", required=True, help="the inputs", **several)
    add("--y", required=True, help="the targets", **several)
    add("--covariates", default=[], help="columns that describe a whole task", **several)
    add("--out", metavar="FILE", type=path, default="prior.pacoh", help="(default: prior.pacoh)")

    add = parser.add_argument_group(
        "the fit (each has a default that suits the model)"
    ).add_argument
    add("--model", type=str.lower, choices=MODELS, help="(default: gp)")
    add("--method", type=str.lower, choices=("map", "vi", "svgd", "nuts"))
    add("--steps", type=int, help="the length of the schedule")
    add("--lam", type=temperature, help="lambda: a number, inf, n or 'sqrt(n)'")
    add("--beta", type=float, help="beta (default: each task's size)")
    add("--seed", type=int, help="the same seed gives the same fit")
    add("--checkpoint", action="store_true", help="save to --out now and then during the fit")
    add("--resume", action="store_true", help="go on with the unfinished fit in --out")
    add("--quiet", action="store_true", help="show no progress bar")

    group = parser.add_argument_group("to let predict flag a task that is unlike these")
    add = group.add_mutually_exclusive_group().add_argument
    add("--shift-check", action="store_true", help="take reference scores from three more fits")
    add("--reference", metavar="TABLE", type=path, help="take them from these other tasks")
    group.add_argument(
        "--context-by",
        metavar="BY",
        default="random",
        help="which points a new task will have: 'random' (the default), 'order' for the first "
        "rows, or an input's name for its smallest values",
    )


def temperature(text: str) -> float | str:
    return text if text in ("n", "sqrt(n)") else float(text)


def run(args: argparse.Namespace) -> None:
    import pyro_pacoh as pacoh

    from ..fitting import digest
    from .tables import read_tasks

    check_output(args.out, *filter(None, (args.table, args.reference)))
    settings = {name: getattr(args, name) for name in _SETTINGS}
    given = [name for name in ("model", *_SETTINGS) if getattr(args, name) is not None]
    tasks = pacoh.Tasks.read(
        args.table,
        task=args.task,
        x=args.x,
        y=args.y,
        covariates=args.covariates,
        drop_missing=args.drop_missing,
        **reader_options(args),
    )
    reference = args.reference and read_tasks(args, tasks.schema, args.reference)
    if reference and (digest(reference) == digest(tasks)).all():
        raise InputError("The reference is the training table. Give other tasks, or --shift-check.")
    tasks[:1].split_points(1, args.context_by)  # refuse a wrong name before the fit
    print(tasks, flush=True)
    watch: dict[str, Any] = {
        "progress": not args.quiet,
        "checkpoint": args.out if args.checkpoint else None,
    }
    if not args.resume:
        model = getattr(pacoh, MODELS[args.model or "gp"])()
        posterior = pacoh.fit(model, tasks, **settings, **watch)
    elif given:
        raise InputError(f"A resumed fit keeps its settings. Leave out --{given[0]}.")
    else:
        posterior = pacoh.load(args.out).resume(tasks, **watch)
    posterior.save(args.out)
    print(f"{posterior}\n\nSaved the prior to {args.out}.")
    if posterior.interrupted:
        print("To go on, give the same table and columns with --resume.")
        raise KeyboardInterrupt
    if reference or args.shift_check:
        posterior = replace(posterior, tasks=tasks).with_reference(
            reference, by=args.context_by, seed=posterior.seed, progress=not args.quiet
        )
        posterior.save(args.out)
        print("Added reference scores, so predict will flag a task that is unlike these.")
