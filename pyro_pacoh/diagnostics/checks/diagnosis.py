"""Runs every check on a fit."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from tqdm.auto import tqdm

from ...errors import FitError, PacohWarning
from . import generalisation, inference
from .examination import CannotCheckError, Examination
from .findings import Diagnosis, Finding, gravest

CHECKS: tuple[Callable[[Examination], Finding | None], ...] = (
    inference.approximation,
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
_OF_THE_WHOLE = (generalisation.overfitting, generalisation.coverage)


def diagnose(exam: Examination, progress: bool) -> Diagnosis:
    """See `HyperPosterior.diagnose`. Of a mixture's members, the gravest finding is given."""
    whole, findings = exam.whole, {}
    if exam.held_out is not None:
        whole.warn_if_seen(exam.held_out)
    heaviest = sorted(whole.used, key=whole.used.__getitem__, reverse=True)
    members = [replace(exam, member=name) for name in heaviest] if whole.stacking else [exam]
    for check in tqdm(CHECKS, "checks", disable=not progress):
        results = (_run(check, each) for each in ([exam] if check in _OF_THE_WHOLE else members))
        if found := [each for each in results if each is not None]:
            findings[check.__name__] = gravest(found)
    return Diagnosis(findings)


def _run(check: Callable[[Examination], Finding | None], exam: Examination) -> Finding | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PacohWarning)  # a refit repeats the fit's own
            finding = check(exam)
    except (CannotCheckError, FitError) as reason:
        finding = Finding("skipped", str(reason))
    if finding is None or exam.member is None:
        return finding
    return replace(finding, message=f"Member {exam.member!r}: {finding.message}")
