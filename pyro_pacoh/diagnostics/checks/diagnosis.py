"""Runs every check on a fit."""

import warnings
from collections.abc import Callable

from tqdm.auto import tqdm

from ...errors import FitError, PacohWarning
from ...tasks import Episodes
from ..known_tasks import warn_if_seen
from . import generalisation, inference
from .examination import CannotCheckError, Examination
from .findings import Diagnosis, Finding

CHECKS: tuple[Callable[[Examination], Finding | None], ...] = (
    inference.convergence,
    inference.collapse,
    inference.stein,
    inference.pareto_k,
    inference.estimator,
    inference.divergences,
    inference.mixing,
    inference.chains,
    generalisation.hyper_prior,
    generalisation.overfitting,
    generalisation.coverage,
)


def diagnose(exam: Examination, progress: bool) -> Diagnosis:
    """See `HyperPosterior.diagnose`."""
    findings, held_out = {}, exam.held_out
    if held_out is not None:
        warn_if_seen(exam.posterior, held_out.query if isinstance(held_out, Episodes) else held_out)
    for check in tqdm(CHECKS, "checks", disable=not progress):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PacohWarning)  # a refit repeats the fit's own
                finding = check(exam)
        except (CannotCheckError, FitError) as reason:
            finding = Finding("skipped", str(reason))
        if finding is not None:
            findings[check.__name__] = finding
    return Diagnosis(findings)
