"""`Auto` against mixed models and LightGBM on real grouped tables.

python -m benchmarks.tables                  # run what is not yet kept, and rewrite the pages
python -m benchmarks.tables --again auto     # after a change to the library
python -m benchmarks.tables Soybean koch     # some tables, printed only
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

from benchmarks.papers import page

from . import report, runs
from .problems import PROBLEMS

RESULTS = Path(__file__).parents[2] / "docs" / "results.md"
DETAILS = Path(__file__).with_name("README.md")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"some of: {' '.join(PROBLEMS)}")
    parser.add_argument("--again", choices=runs.METHODS, action="append", default=[])
    options = parser.parse_args()
    if unknown := set(options.tables) - set(PROBLEMS):
        parser.error(f"there is no table {min(unknown)!r}")
    torch.set_num_threads(1)
    scores = pd.concat(
        runs.scores(PROBLEMS[name], method, again=method in options.again)
        for name in tqdm(options.tables or PROBLEMS, unit="table")
        for method in runs.METHODS
    )
    results = report.results(scores)
    print(results["results"], results["summary"], sep="\n\n")
    if not options.tables:
        page.write({name: results[name] for name in ("summary", "tables")}, RESULTS)
        page.write({name: results[name] for name in ("results", "problems")}, DETAILS)


if __name__ == "__main__":
    main()
