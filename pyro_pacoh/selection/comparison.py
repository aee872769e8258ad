"""Several models or methods on the same held-out points."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd

from ..errors import FitError, InputError
from ..families.gp import GP
from ..fitting.folds import Options, Split, checked, fit_and_score, options_of, splits
from ..fitting.start import Learner
from ..model.base import Model
from ..posterior.posterior import Posterior
from ..posterior.scores import Scores, joined
from ..posterior.summary import Summary
from ..runtime.isolation import chosen_seed
from ..runtime.jobs import run_jobs
from ..settings import check_level
from ..tasks import Episodes, Tasks
from .references import score_alone, score_pooled

ALONE, POOLED = "no meta-learning", "all tasks pooled"
Candidate = Model | Learner | Posterior | Options
Scorer = Callable[[Options, Split, float], Scores]

# The scores that can rank, best first, and whether more is better.
_RANKING = {"log_density": True, "accuracy": True, "rmse": False}
_ALSO_SHOWN = {"pooled_coverage": "coverage", "pooled_calibration_error": "calibration_error"}


class Table(Summary):
    """A `Summary` that prints all of its columns."""

    def _text(self) -> str:
        return self.to_string(float_format="{:.4g}".format, na_rep="–", index_names=False)


def compare(
    candidates: Mapping[str, Candidate] | Sequence[Candidate] | Model | Learner | Posterior,
    tasks: Tasks,
    *,
    held_out: Tasks | Episodes | None = None,
    folds: int = 5,
    context_size: float | None = None,
    by: str = "random",
    level: float = 0.9,
    seed: int | None = 0,
    executor: Executor | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """A table of candidates, best first, beside "no meta-learning" and "all tasks pooled".

    All are scored on the same points of the same tasks. Beside each score stand its difference
    from the best row's, `…_diff`, and the standard error of that difference, `…_se`, which is
    paired over tasks. The two references use the first candidate's model: for `Auto` that is
    `GP()` or, once it is fitted, its leading member.

    Args:
        candidates: by name, each a model, a dict of options for `fit` such as
            `{"model": GP(), "method": "vi"}`, or a posterior. That is scored as it is on
            `held_out` tasks, and in folds is fitted again with its own settings.
        held_out: other tasks to score on. Without them `tasks` are cross-validated in `folds`.
        options: those of `fit` that all candidates share. The rest is as in `cross_validate`.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> sorted(compare({"line": pacoh.Linear()}, tasks, folds=2, steps=20, progress=False).index)
    ['all tasks pooled', 'line', 'no meta-learning']
    """
    check_level(level)
    named = _named(candidates)
    parts = splits(tasks, held_out, folds, context_size, by, chosen_seed(seed))
    first = _one_model(next(iter(named.values())))
    rows: dict[str, tuple[Scorer, Candidate]] = {}
    for name, candidate in named.items():
        is_ready = held_out is not None and isinstance(candidate, Posterior)
        rows[name] = partial(_score, candidate) if is_ready else fit_and_score, candidate
    rows |= {ALONE: (score_alone, first), POOLED: (score_pooled, first)}
    jobs = [
        [(scorer, _options(name, each, options, len(split.train)), split, level) for split in parts]
        for name, (scorer, each) in rows.items()
    ]
    outcomes = score_all(jobs, executor, "fits" if progress else None)
    return _table(dict(zip(rows, outcomes, strict=True)))


def score_all(
    jobs: Sequence[Sequence[tuple[Scorer, Options, Split, float]]],
    executor: Executor | None,
    progress: str | None,
) -> list[Scores | FitError]:
    """Each candidate's scores over its jobs, one a split, or its first failure."""
    results = iter(run_jobs(_attempt, chain(*jobs), executor, progress))
    outcomes: list[list[Any]] = [[next(results) for _ in own] for own in jobs]
    failures = [[part for part in own if isinstance(part, FitError)] for own in outcomes]
    return [bad[0] if bad else joined(own) for bad, own in zip(failures, outcomes, strict=True)]


def _attempt(scorer: Scorer, options: Options, split: Split, level: float) -> Scores | FitError:
    """A fit that breaks down loses its own row, and not everyone's."""
    try:
        return scorer(options, split, level)
    except FitError as error:
        return error


def _score(posterior: Any, options: Options, split: Split, level: float) -> Scores:
    return posterior.evaluate(split.test, level=level, seed=split.seed, progress=False)


def _model(candidate: Candidate) -> Any:
    """What `fit` would take for a candidate."""
    if isinstance(candidate, Posterior):
        candidate = options_of(candidate, 1)
    return candidate.get("model") if isinstance(candidate, Mapping) else candidate


def _one_model(candidate: Candidate) -> Candidate:
    """The references need a single hyper-prior, which a mixture of models lacks."""
    if isinstance(candidate, Posterior):
        return Posterior.of(candidate.leading_fit)
    return GP() if isinstance(_model(candidate), Learner) else candidate


def _named(candidates: Any) -> dict[str, Candidate]:
    if isinstance(candidates, Model | Learner | Posterior):
        candidates = [candidates]
    if isinstance(candidates, list | tuple):
        named: dict[str, Candidate] = {}
        for number, each in enumerate(candidates, 1):
            name = type(_model(each)).__name__
            named[f"{name} {number}" if name in named else name] = each
        candidates = named
    if not isinstance(candidates, Mapping) or not candidates:
        raise InputError('Give the candidates by name, as in {"gp": GP(), "line": Linear()}.')
    if taken := [name for name in (ALONE, POOLED) if name in candidates]:
        raise InputError(f"The row {taken[0]!r} is always added. Give your candidate another name.")
    return dict(candidates)


def _options(name: str, candidate: Any, shared: Options, count: int) -> Options:
    if isinstance(candidate, Posterior):
        candidate = options_of(candidate, count)
    options = {**shared, **(candidate if isinstance(candidate, Mapping) else {"model": candidate})}
    if not isinstance(options.get("model"), Model | Learner):
        raise InputError(
            f"The candidate {name!r} has no model. Give one such as GP(), or a dict such as "
            '{"model": GP(), "method": "vi"}.'
        )
    return checked(options)


def _table(outcomes: Mapping[str, Scores | FitError]) -> pd.DataFrame:
    scored = {name: each for name, each in outcomes.items() if isinstance(each, Scores)}
    failed = {name: each for name, each in outcomes.items() if isinstance(each, FitError)}
    if not scored:
        raise next(iter(failed.values()))
    columns: dict[str, Any] = {}
    for score, more_is_better in _RANKING.items():
        have = {
            name: each.per_task[score].to_numpy() for name, each in scored.items() if score in each
        }
        if have:
            per_task = pd.DataFrame(have)
            best = per_task.mean().idxmax() if more_is_better else per_task.mean().idxmin()
            gaps = per_task.sub(per_task[best], axis=0)
            columns |= {
                score: per_task.mean(),
                f"{score}_diff": gaps.mean(),
                f"{score}_se": gaps.sem(),
            }
    for score, shown in _ALSO_SHOWN.items():
        if have := {name: each[score] for name, each in scored.items() if score in each}:
            columns[shown] = pd.Series(have)
    key = next(score for score in _RANKING if all(score in each for each in scored.values()))
    rows = pd.DataFrame(columns, pd.Index(list(outcomes), name="model"))
    table = Table(rows.sort_values(key, ascending=not _RANKING[key], kind="stable"))
    count = len(next(iter(scored.values())).per_task)
    notes = [f"{count:,} held-out tasks, ranked by {key}. _diff is from the best; _se is paired."]
    if key != "log_density":
        notes.append("A point predictor has no density or interval, so those cells are empty.")
    table.attrs["notes"] = notes + [f"{name} failed: {error}" for name, error in failed.items()]
    return table
