"""A meta-learned prior as a scikit-learn estimator. Needs the extra `sklearn`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ..api.entry import fit
from ..auto.learner import Auto
from ..errors import InputError
from ..tasks import Tasks
from ..tasks.arrays import as_frame
from ..tasks.levels import keys, labels_of
from ..tasks.measures import ROLES
from ..tasks.names import Names, as_list, has, matches

# Columns of our own, named so that no column of X is.
_GROUP, _WEIGHT, _TARGET = "<group>", "<weight>", "<y>"
_GROUPS = {"groups": True}


class _Estimator(BaseEstimator):
    """What both estimators share. `PacohRegressor` describes the arguments."""

    # Under scikit-learn's metadata routing, the groups reach every method without being asked for.
    __metadata_request__fit = __metadata_request__score = _GROUPS
    __metadata_request__predict = __metadata_request__predict_proba = _GROUPS

    def __init__(
        self,
        model: Any = None,
        *,
        task: Names = None,
        x: Names = None,
        covariates: Names = (),
        pooled: Names = (),
        since_start: Names = (),
        keep_missing: bool = False,
        exposure: Names = None,
        trials: Names = None,
        stderr: Names = None,
        censored: Names = None,
        random_state: int | np.random.RandomState | None = 0,
        fit_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.task = task
        self.x = x
        self.covariates = covariates
        self.pooled = pooled
        self.since_start = since_start
        self.keep_missing = keep_missing
        self.exposure = exposure
        self.trials = trials
        self.stderr = stderr
        self.censored = censored
        self.random_state = random_state
        self.fit_options = fit_options

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learn a prior from the groups of X. `sample_weight` multiplies a row's log likelihood."""
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        check_consistent_length(X, y, groups, sample_weight)
        frame = self._frame(X, groups, reset=True)
        roles = self._roles(frame)
        targets = self._targets(y)
        if sample_weight is not None:
            if not np.asarray(sample_weight).any():
                raise InputError("Every sample_weight is zero, so there is nothing to learn from.")
            frame, roles["weights"] = frame.assign(**{_WEIGHT: np.asarray(sample_weight)}), _WEIGHT
            if isinstance(classes := targets.get(_TARGET), pd.Categorical):
                classes = pd.Series(classes).where(np.asarray(sample_weight) != 0)
                targets[_TARGET] = classes.array.remove_unused_categories()
        self.training_ = frame.assign(**targets)
        tasks = Tasks.from_frame(
            self.training_, y=list(targets), keep_missing=self.keep_missing, **roles
        )
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        options = {"seed": seed, "progress": False, **(self.fit_options or {})}
        self.posterior_ = fit(Auto() if self.model is None else self.model, tasks, **options)
        return self

    def predict_frame(
        self, X: Any, *, known: Any = None, groups: Any = None, level: float = 0.9
    ) -> pd.DataFrame:
        """`posterior.predict` for every row of X, on its index.

        `known` is like y, with NaN or None where a row's target is not known. The other rows are
        context for their group. As it follows the rows of X, it passes through a `Pipeline`.
        """
        check_is_fitted(self, "posterior_")
        check_consistent_length(X, known, groups)
        frame, schema = self._frame(X, groups, reset=False), self.posterior_.schema
        task = schema.task_columns
        own, asked = (keys(labels_of(part, task).to_numpy()) for part in (self.training_, frame))
        context = [self.training_[own.isin(asked)]]
        if known is not None:
            targets = pd.DataFrame(np.asarray(known).reshape(len(frame), -1)).infer_objects()
            if targets.shape[1] != len(schema.y_columns):
                raise InputError(f"known has {targets.shape[1]} columns. Give it those of y.")
            given = {name: targets[i].array for i, name in enumerate(schema.y_columns)}
            rows = frame.assign(**given, **{_WEIGHT: 1.0})
            context.append(rows[targets.notna().any(axis=1).to_numpy()])
        context = [part for part in context if len(part)] or context
        return self.posterior_.predict(frame, pd.concat(context), level=level)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.keep_missing
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _targets(self, y: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _frame(self, X: Any, groups: Any, reset: bool) -> pd.DataFrame:
        if groups is not None and self.task is not None:
            raise InputError("task= already names the labels. Leave out groups.")
        if groups is None and self.task is None:
            raise InputError(
                "Nothing says which group a row belongs to. Name the column of labels with task=, "
                "or pass groups to fit, predict and score. A scorer named in scoring= never passes "
                "them, so cross-validation is simplest with task=."
            )
        frame = None if issparse(X) else as_frame(X, "X")
        if frame is None:
            array = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)
            frame = pd.DataFrame(array).infer_objects()
        else:
            validate_data(self, frame, reset=reset, skip_check_array=True)
        if not reset:
            frame = frame.set_axis(self.training_.columns[: frame.shape[1]], axis=1)
        return frame if groups is None else frame.assign(**{_GROUP: list(groups)})

    def _roles(self, frame: pd.DataFrame) -> dict[str, Any]:
        columns = [name for name in frame if name != _GROUP]

        def named(name: Any) -> Any:
            is_position = isinstance(name, int) and -len(columns) <= name < len(columns)
            return columns[name] if is_position and not has(frame, name) else name

        parts = {"task", "x", "covariates", "pooled", "since_start", *ROLES}
        given = self.get_params(deep=False)
        roles = {k: list(map(named, as_list(given[k]))) for k in parts & given.keys()}
        if self.x is None:
            taken = [n for part, names in roles.items() if part != "since_start" for n in names]
            roles["x"] = [name for name in columns if not matches(name, taken)]
        return roles | {"task": roles["task"] or [_GROUP], "x": roles["x"] or None}


class PacohRegressor(RegressorMixin, _Estimator):
    """Predicts numbers for rows in groups, which `task` names among the columns of X.

    A group that was in the training data is predicted from its training rows, as in a mixed
    model. A new one, as under `GroupKFold`, is predicted from the learned prior and from those of
    its rows whose targets are `known`.

    Args:
        model: as in `pacoh.fit`; by default `Auto()`.
        task: the column or columns of labels, by name or position. Without it, pass `groups`
            to every method.
        x: the inputs; by default all columns that have no other part.
        covariates, pooled, since_start, keep_missing, exposure, trials, stderr, censored: as in
            `Tasks.from_frame`.
        random_state: the fit's seed.
        fit_options: further arguments of `pacoh.fit`, such as `{"steps": 200}`.

    Attributes:
        posterior_: the result of `pacoh.fit`.
    """

    def predict(
        self, X: Any, *, known: Any = None, groups: Any = None, return_std: bool = False
    ) -> Any:
        """The predictive means, and with `return_std` their standard deviations too."""
        table = self.predict_frame(X, known=known, groups=groups)
        targets = self.posterior_.schema.y_columns

        def part(name: str) -> np.ndarray:
            columns = name if len(targets) == 1 else [f"{target}_{name}" for target in targets]
            return table[columns].to_numpy()

        if "label" in table:  # the likelihood has taken the numbers 0, 1, ... for classes
            chances = table.iloc[:, 1:].to_numpy(float)
            values = np.arange(chances.shape[1])
            mean = chances @ values
            variance = (chances * (values - mean[:, None]) ** 2).sum(1)
            table = pd.DataFrame({"mean": mean, "stddev": np.sqrt(variance)})
        return (part("mean"), part("stddev")) if return_std else part("mean")

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> float:
        """The R² of `predict`."""
        return r2_score(y, self.predict(X, groups=groups), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, y: Any) -> dict[str, Any]:
        values = np.asarray(y)
        table = pd.DataFrame(values.reshape(len(values), -1))
        try:
            table = table.mask(table.isna()).astype(float)
        except (TypeError, ValueError):
            raise InputError("y does not hold numbers. For classes, use PacohClassifier.") from None
        names = [_TARGET] if table.shape[1] == 1 else [f"<y{i}>" for i in table]
        return dict(zip(names, table.to_numpy().T, strict=True))


class PacohClassifier(ClassifierMixin, _Estimator):
    """Predicts classes, which may be ordered, for rows in groups. See `PacohRegressor`."""

    def predict_proba(self, X: Any, *, known: Any = None, groups: Any = None) -> np.ndarray:
        """The probability of each of `classes_`."""
        table = self.predict_frame(X, known=known, groups=groups)
        fitted = keys(np.array(self.posterior_.schema.classes, dtype=object))
        # A class whose rows all had weight 0 was not fitted, and gets the column of zeros.
        chances = np.pad(table.iloc[:, 1:].to_numpy(float), ((0, 0), (0, 1)))
        return chances[:, fitted.get_indexer(keys(self.classes_))]

    def predict(self, X: Any, *, known: Any = None, groups: Any = None) -> np.ndarray:
        """The most probable classes."""
        chances = self.predict_proba(X, known=known, groups=groups)
        return self.classes_[chances.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> float:
        """The accuracy of `predict`."""
        return accuracy_score(y, self.predict(X, groups=groups), sample_weight=sample_weight)

    def _targets(self, y: Any) -> dict[str, Any]:
        if isinstance(y, pd.DataFrame):
            y = y.squeeze(axis=1)
        if not isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
            y = column_or_1d(y, warn=True)
        classes = pd.Categorical(y).remove_unused_categories()
        # Sorted, as scikit-learn's scores assume, though an ordered target keeps its own order.
        self.classes_ = np.sort(np.array(classes.categories.tolist()))
        if not classes.ordered:
            check_classification_targets(np.array(classes.dropna().tolist()))
        return {_TARGET: classes}
