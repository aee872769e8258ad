"""The encoded texts of the text study, kept in a cache folder so that they are computed once."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_pacoh import datasets
from pyro_pacoh.families.text.encoder import TextEncoder

CACHE = Path(tempfile.gettempdir(), "pyro-pacoh-features")
Encoded = tuple[pd.DataFrame, np.ndarray]


def encoded(encoder: TextEncoder, table: pd.DataFrame, cache: Path) -> Encoded:
    key = hashlib.sha256(f"{encoder!r}{table.to_json()}".encode()).hexdigest()
    path = cache / f"{key[:24]}.npy"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.save(path.with_suffix(".part.npy"), encoder.features(table.text, table.get("pair")))
        path.with_suffix(".part.npy").replace(path)
    return table, np.load(path)


def some_rows(table: pd.DataFrame, count: int) -> pd.DataFrame:
    return table.sample(min(count, len(table)), random_state=0).reset_index(drop=True)


def glue(encoder: TextEncoder, split: str, rows: int, cache: Path) -> dict[str, Encoded]:
    tables = {task: datasets.glue(task) for task in datasets.GLUE_TASKS}
    return {
        task: encoded(encoder, some_rows(table[table.split == split], rows), cache)
        for task, table in tables.items()
    }


def leopard(encoder: TextEncoder, task: str, rows: int, cache: Path) -> tuple[Encoded, Encoded]:
    contexts, query = datasets.leopard(task)
    return encoded(encoder, contexts, cache), encoded(encoder, some_rows(query, rows), cache)
