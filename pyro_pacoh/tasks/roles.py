"""Which column of a table plays which part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from .files import ReadOptions, read_table
from .measures import ROLES, informative_rows
from .missing import is_missing
from .names import Names, as_list, column, key, listing, locator, matches, positions_by_key, show


@dataclass(frozen=True)
class Roles:
    """The column names that `Tasks.from_frame` takes, checked against each other."""

    task: list[str]
    x: list[str]
    y: list[str]
    covariates: list[str]
    pooled: list[str]
    since_start: list[str]
    measures: dict[str, str]

    @classmethod
    def of(
        cls,
        task: Names,
        x: Names,
        y: Names,
        covariates: Names,
        pooled: Names,
        since_start: Names,
        measures: Sequence[Any],
    ) -> "Roles":
        """From arguments as a user gives them; `measures` are in the order of `ROLES`."""
        if x is not None and not as_list(x) and not as_list(pooled):
            raise InputError("Name one or more columns as x=, or for no inputs leave it out.")
        given = {role: as_list(name) for role, name in zip(ROLES, measures, strict=True)}
        for role, names in given.items():
            if len(names) > 1 or any(isinstance(name, bool) for name in names):
                raise InputError(f"{role}= takes the name of one column of the table.")
        task, x, y, covariates, pooled, since_start = (
            [str(name) for name in as_list(names)]
            for names in (task, x, y, covariates, pooled, since_start)
        )
        named = {role: str(names[0]) for role, names in given.items() if names}
        return cls(task, x, y, covariates, pooled, since_start, named)

    def __post_init__(self) -> None:
        if not self.task or not self.y:
            raise InputError("Name one or more columns as each of task= and y=.")
        # A part of a key may also describe its tasks, as the shop does in (shop, item).
        label = self.task if len(self.task) == 1 else []
        for names in (
            [*label, *self.x, *self.y, *self.covariates],
            [*label, *self.y, *self.pooled],
            [*self.task, *self.y, *self.measures.values()],
        ):
            if len(set(names)) < len(names):
                raise InputError(
                    f"Column {show(max(names, key=names.count))} is named twice, in parts that "
                    "one column cannot both play. Use it as only one of them."
                )
        for name in self.since_start:
            if not matches(name, self.x) or name in self.pooled:
                raise InputError(f"since_start= takes inputs. Name {show(name)} in x= too.")
        for role in ("stderr", "censored"):
            if role in self.measures and len(self.y) > 1:
                raise InputError(
                    f"{role}= describes one target, but there are {len(self.y)}. Fit that target "
                    "apart from the others."
                )

    @property
    def names(self) -> list[str]:
        """Every column, once."""
        parts = self.task, self.x, self.y, self.covariates, self.pooled, self.measures.values()
        return list(dict.fromkeys(name for part in parts for name in part))

    def respelled(self, identify: Callable[[str], Any]) -> "Roles":
        """With one spelling, the first, for the names that `identify` takes for one column."""
        spellings: dict[Any, str] = {}

        def first(name: str) -> str:
            return spellings.setdefault(identify(name), name)

        lists = self.task, self.x, self.y, self.covariates, self.pooled, self.since_start
        task, x, y, covariates, pooled, since_start = (list(map(first, part)) for part in lists)
        measures = {role: first(name) for role, name in self.measures.items()}
        return Roles(task, x, y, covariates, pooled, since_start, measures)

    def read(
        self, path: str | PathLike[str], ordered: Sequence[Any] | None, options: ReadOptions
    ) -> tuple[pd.DataFrame, "Roles"]:
        """These columns of a file, and the roles with any column that limits such as "<0.5" add.

        `ordered` has the target's classes, if it is ordinal.
        """
        kinds: dict[str, str | None] = dict.fromkeys(self.names[1:])
        kinds |= dict.fromkeys(self.measures.values(), "number")
        as_typed = [*self.task[1:], *self.pooled, *(self.y if ordered is not None else ())]
        as_typed += as_list(self.measures.get("censored"))
        kinds |= dict.fromkeys(as_typed, "category")
        sides = self.measures.get("censored", f"{self.y[0]} is censored")
        limits = (self.y[0], sides) if len(self.y) == 1 else None
        frame = read_table(path, self.task[0], kinds, (), limits, **options).values
        roles = (
            replace(self, measures=self.measures | {"censored": sides}) if sides in frame else self
        )
        for name in self.pooled:
            if "NA" in frame[name].cat.categories:
                warn(
                    f"Column {name!r} has 'NA', which is read as a level. If it marks a missing "
                    "value, name it in missing=."
                )
        target = column(frame, self.y[0])
        if not isinstance(target.dtype, pd.CategoricalDtype) and ordered is None:
            return frame, roles
        # A file declares no classes, so one that only rows without information have is none.
        is_used = np.zeros(len(frame), bool)
        is_used[informative_rows(frame, self.measures, self.y)] = True
        if ordered is not None:
            target = _in_order(target.where(is_used), as_list(ordered), frame)
        elif not is_used.all() and not target.cat.ordered:
            target = target.where(is_used).cat.remove_unused_categories()
        return frame.assign(**{self.y[0]: target}), roles


def _in_order(values: pd.Series, classes: list[Any], frame: pd.DataFrame) -> pd.Categorical:
    positions = positions_by_key(classes)
    if len(classes) < 2 or len(set(map(key, classes))) < len(classes):
        raise InputError("ordered= takes the target's classes, each once, from the lowest up.")
    codes = values.astype(object).map(lambda value: positions.get(key(value), -1)).to_numpy(int)
    if (stray := (codes < 0) & ~is_missing(values)).any():
        at = int(stray.argmax())
        raise InputError(
            f"The target has {show(values.iloc[at])} at {locator(frame)(at)}, which is not among "
            f"{listing(classes)}. Add it to ordered=, or if it marks a gap, name it in missing=."
        )
    return pd.Categorical.from_codes(codes, classes, ordered=True)
