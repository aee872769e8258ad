"""How long `Tasks.read` takes beside `pandas.read_csv`, on long and on wide tables.

Prints the least processor time of several runs. Run with `python -m benchmarks.reading`.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_pacoh import Tasks
from pyro_pacoh.tasks.files import read_table

ROWS = 1_000_000


def tables() -> Iterator[tuple[str, pd.DataFrame, dict[str, str]]]:
    rng = np.random.default_rng(0)
    long = pd.DataFrame(rng.normal(size=(ROWS, 2)), columns=["x", "y"])
    long.insert(0, "task", np.arange(ROWS) // 20)
    yield "long", long, {}
    yield "long, 2 decimals", (long * [1, 10, 10] + [0, 50, 50]).round(2), {}
    yield "long, decimal commas", long, {"sep": ";", "decimal": ","}
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROWS) % 20, unit="D")
    yield "long, names and dates", long.assign(task="p" + long.task.astype(str), x=days), {}
    seconds = pd.to_timedelta(rng.integers(0, 10**8, ROWS), unit="s")
    yield "long, times of day", long.assign(x=pd.Timestamp("2024-01-01") + seconds), {}
    for rows, columns in ((10, 384), (2000, 384), (100, 5000)):
        wide = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
        yield f"wide, {rows} × {columns}", wide.assign(task=np.arange(rows) // 5, y=1.5), {}


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, frame, dialect in tables():
            frame.to_csv(path, index=False, **dialect)
            x = [column for column in frame if column.startswith("x")]
            results[name] = {
                "read_csv": seconds(partial(pd.read_csv, path, **dialect)),
                "its file part": seconds(
                    partial(read_table, path, "task", dict.fromkeys([*x, "y"]))
                ),
                "Tasks.read": seconds(partial(Tasks.read, path, task="task", x=x, y="y")),
            }
    table = pd.DataFrame(results).T[["read_csv", "Tasks.read", "its file part"]]
    print(table.assign(ratio=table["Tasks.read"] / table["read_csv"]).round(3).to_string())


if __name__ == "__main__":
    main()
