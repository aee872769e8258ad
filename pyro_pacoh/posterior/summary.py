"""Draws as a table, and a fit as a few lines of text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..model.base import Model
from ..settings import check_level
from .fit import Fit

_DRAWS_FOR_INTERVALS = 20
_MOST_ROWS_A_SITE = 32


class Summary(pd.DataFrame):
    """A DataFrame that prints, below itself, why a column or a row is missing."""

    def __repr__(self) -> str:
        return "\n".join([self._text(), *self.attrs.get("notes", ())])

    def _text(self) -> str:
        return super().__repr__()

    def _repr_html_(self) -> None:
        return None


def summarise(
    draws: Mapping[str, np.ndarray], level: float = 0.9, note: str | None = None
) -> pd.DataFrame:
    """One row for each element of each site, with those statistics that the draws can support."""
    check_level(level)
    count = len(next(iter(draws.values()), ()))
    large = [name for name, values in draws.items() if values[0].size > _MOST_ROWS_A_SITE]
    rows = {
        element_name(name, index): values[:, *index]
        for name, values in draws.items()
        if name not in large
        for index in _free_entries(values)
    }
    table = pd.DataFrame(rows, index=range(count), dtype=float)
    columns, notes = {"mean": table.mean()}, []
    if count == 1:
        notes.append('A point estimate has no spread. For one, fit with method="svgd" or "nuts".')
    else:
        columns["sd"] = table.std()
    if count >= _DRAWS_FOR_INTERVALS:
        columns |= {f"{100 * q:g}%": table.quantile(q) for q in (0.5 - level / 2, 0.5 + level / 2)}
    elif count > 1:
        notes.append(
            f'{count} particles are too few for intervals. A small model has them by method="nuts".'
        )
    if large:
        notes.append(f"Too large to list: {', '.join(large)}. See sample().")
    summary = Summary(columns)
    summary.attrs["notes"] = [*notes, note] if note else notes
    return summary


def _free_entries(values: np.ndarray) -> list[Any]:
    """A site's elements, less the constants and repeats of a triangular or symmetric matrix."""
    indices = list(np.ndindex(values.shape[1:]))
    if values.ndim < 3 or not 1 < values.shape[-1] == values.shape[-2]:
        return indices
    is_triangular = not np.triu(values, 1).any()
    is_symmetric = np.allclose(values, values.swapaxes(-1, -2))
    is_one = np.abs(values - 1).max(0) < 1e-6
    if not (is_triangular or is_symmetric):
        return indices
    return [at for at in indices if at[-1] < at[-2] or (at[-1] == at[-2] and not is_one[at])]


def by_member(summaries: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One table of several, by the prefix of their rows. A note names those that it concerns."""
    if list(summaries) == [""]:
        return summaries[""]
    table = Summary(
        pd.concat(each.add_prefix(prefix, axis=0) for prefix, each in summaries.items())
    )
    concerned: dict[str, list[str]] = {}
    for prefix, each in summaries.items():
        for note in each.attrs["notes"]:
            concerned.setdefault(note, []).append(prefix.removesuffix("."))
    table.attrs["notes"] = [f"{', '.join(names)}: {note}" for note, names in concerned.items()]
    return table


def units_note(model: Model, advice: str = "", subject: str = "These") -> str | None:
    """Say so if the model's parameters are not in the data's units."""
    scaling = model.data.scaling
    parts = {
        "inputs": (scaling.x_shift, scaling.x_scale),
        "covariates": (scaling.covariate_shift, scaling.covariate_scale),
        "targets": (scaling.y_shift, scaling.y_scale),
    }
    changed = [name for name, (shift, scale) in parts.items() if shift.any() or (scale != 1).any()]
    if not changed:
        return None
    units = f"the model's units, with standardised {' and '.join(changed)}"
    return f"{subject} are in {units}.{advice}"


def element_name(site: str, index: tuple[int, ...]) -> str:
    """Such as "center[0]", or the site's own name for a scalar."""
    return site + (f"[{', '.join(map(str, index))}]" if index else "")


def describe(fit: Fit, sizes: tuple[int, int]) -> dict[str, str]:
    """What was fitted, to what, how, and at which temperatures, for tasks within these sizes."""
    schema, temperatures = fit.model.data.schema, fit.temperatures
    weights = temperatures.weights(torch.tensor(sizes, dtype=torch.float64)).tolist()
    inputs = ", ".join(schema.x_columns) or "no inputs"
    inputs = f"inputs of shape {schema.x_shape}" if schema.image_shape else inputs
    chains = f"{len(fit.chains)} chains of " * (len(fit.chains) > 1)
    lines = {
        "model": repr(fit.model),
        "data": f"{temperatures.tasks:,} tasks of {_span(*sizes)} points; "
        f"{', '.join(schema.y_columns)} from {inputs}",
        "objective": repr(fit.objective),
        "tempering": f"{temperatures}; task weight {_span(*weights)}",
        "method": f"{fit.method!r}, {chains}{fit.steps:,} of "
        f"{fit.schedule.steps:,} steps, seed {fit.seed}",
    }
    if fit.chosen_adaptation:
        lines["adaptation"] = repr(fit.chosen_adaptation)
    return lines


def _span(*ends: float) -> str:
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in sorted(ends)))
