"""Did the method find the hyper-posterior? A check returns None where it does not apply."""

import math
from dataclasses import replace

import numpy as np
from pyro.ops.stats import split_gelman_rubin

from ...fitting.quality import caveat
from ...inference import quality
from ...inference.approximation import Approximation
from ...inference.draws import Draws
from ...inference.svgd import SVGD
from ...inference.vi import VI
from ...model.sampling import LEAST_SAMPLE_SIZE
from ...posterior.arviz.compat import highest_k, pareto_smooth
from ..density import density, draws_by_chain, evenly, task_weights
from .examination import CannotCheckError, Examination
from .findings import Finding
from .stein import relative_discrepancy, spread_ratio

_GAIN_A_POINT = 0.03
_POINTS_FOR_K = 2_500_000
LEAST_SPREAD = 0.3
_ONE_POINT = 0.02  # in units of the hyper-prior's spread
_MOST_DISCREPANCY = 0.15
_MOST_DISAGREEMENT = 0.5
_HIGHEST_R_HAT = 1.05


def approximation(exam: Examination) -> Finding | None:
    """What the fit itself warned of, so that the two never disagree. A sampler has `mixing`."""
    posterior = exam.posterior
    is_whole = posterior.steps >= posterior.schedule.steps or posterior.method.stops_itself
    if posterior.method.is_sampler or not is_whole or "validation" in exam.chain.history:
        return None
    if exam.member is not None or isinstance(posterior.method, Draws):
        return None  # held-out tasks vouch for a member, and saved draws have no run to judge
    if fault := caveat(posterior, exam.tasks):
        return Finding("warning", fault)
    return Finding("ok", "The quick check that follows each fit finds no fault.")


def convergence(exam: Examination) -> Finding | None:
    """A falling learning rate flattens any history, so take more steps and see what they gain."""
    posterior, schedule = exam.posterior, exam.posterior.schedule
    if posterior.steps < schedule.steps and "validation" not in exam.chain.history:
        cure = "Go on with posterior.resume()."
        message = f"The run was cut short at step {posterior.steps:,} of {schedule.steps:,}."
        return Finding("warning", message, posterior.steps, cure)
    if posterior.method.is_sampler:
        return None
    if "validation" in exam.chain.history:
        return Finding("ok", f"Step {posterior.steps:,} scored best on the validation tasks.")
    if all(posterior.method.has_converged(chain.state) for chain in posterior.chains):
        return Finding("ok", "The search has reached the mode.")
    if posterior.objective.fidelity == "surrogate":
        raise CannotCheckError("The objective has no value to watch. Fit with validation=.")

    most = exam.affordable

    def objective(chain: Approximation) -> float:
        z, log_guide = exam.draw(chain, 32)
        return np.mean(density(posterior, z, exam.seed, most=most).log_density - log_guide)

    gain = objective(exam.continued) - objective(exam.probe_start)
    points = task_weights(posterior, exam.tasks) @ exam.tasks.sizes
    # Among draws from the hyper-posterior itself, the log density varies by √(D/2).
    tolerance = max(1 + math.sqrt(exam.size / 2), _GAIN_A_POINT * points)
    return Finding.of(
        gain > tolerance,
        gain,
        f"Further steps change the objective by {gain:+.3g}; up to {tolerance:.3g} is harmless.",
        "The fit has not converged.",
        f"Fit with more steps, such as steps={max(3 * schedule.steps, 500)}.",
    )


def collapse(exam: Examination) -> Finding | None:
    """Whether particles, or a guide, are far narrower than the hyper-posterior."""
    if not has_spread(exam) or exam.posterior.method.stops_itself:  # its spread is the curvature's
        return None
    z, score = exam.scored_draws
    ratio = spread_ratio(z, score)
    seen = f"The spread is about {ratio:.0%} of what the density calls for."
    is_guide = exam.posterior.method.has_density
    finding = Finding.of(
        ratio < LEAST_SPREAD,
        ratio,
        seen,
        "The guide is too narrow." if is_guide else "The particles have collapsed.",
        "Fit with more steps, or VI(initial_scale=0.3)."
        if is_guide
        else 'Use SVGD(per_coordinate=True), more particles or steps, or method="nuts".',
    )
    if isinstance(method := exam.posterior.method, VI) and method.narrow:  # narrow on purpose
        return _excused_if_large(exam, finding)
    # A few networks never span their density. As an ensemble they still help, if they differ.
    apart = np.sqrt(np.mean(z.var(0) / exam.chain.spread.cpu().numpy() ** 2)) > _ONE_POINT
    if exam.is_large and apart and not is_guide and finding.status == "warning":
        message = "The particles differ, but understate the uncertainty about the prior."
        finding = _excused_if_large(exam, replace(finding, message=f"{message} {seen}"))
    return finding


def stein(exam: Examination) -> Finding | None:
    """The kernel Stein discrepancy of the particles. A guide has Pareto k in its place."""
    if not has_spread(exam) or exam.posterior.method.has_density:
        return None
    value = relative_discrepancy(*exam.scored_draws)
    finding = Finding.of(
        value > _MOST_DISCREPANCY,
        value,
        f"The relative kernel Stein discrepancy is {value:.2f}; exact draws have 0, one point 1.",
        "The particles do not follow the hyper-posterior.",
        'Fit with more steps or particles, or compare with method="nuts".',
    )
    return _excused_if_large(exam, finding)


def pareto_k(exam: Examination) -> Finding | None:
    """The tail of the ratios p/q, which is heavy if the guide misses mass (Yao et al. 2018)."""
    if not exam.posterior.method.has_density or not has_spread(exam):
        return None
    # k is noisy: its standard error is about 0.2 at 2,000 draws, and 0.1 at 16,000.
    cost = len(exam.tasks.x) * (1 if exam.posterior.objective.fidelity == "exact" else 4)
    count = 100 if exam.is_large else min(16_000, max(500, _POINTS_FOR_K // cost))
    z, log_guide = exam.draw(exam.chain, count)
    _, k = pareto_smooth(exam.exact_density(z).log_density - log_guide)
    finding = Finding.of(
        k > highest_k(count),
        k,
        f"Pareto k of the guide is {k:.2f}; up to {highest_k(count):.2g} is good.",
        "The guide is too narrow, or of the wrong shape.",
        'Try more steps, method=AutoVI(AutoMultivariateNormal), or method="nuts".',
    )
    return _excused_if_large(exam, finding)


def estimator(exam: Examination) -> Finding | None:
    """The effective sample size behind each task's evidence."""
    posterior = exam.posterior
    evidence = posterior.objective.estimator_of_evidence
    if evidence is None or evidence.is_exact:
        return None
    if (size := posterior.sample_size) is None:
        size = np.median(posterior.evidence(evenly(exam.tasks, 64), seed=exam.seed).sample_size)
    if not np.isfinite(size):  # a bound, which weighs no draws
        return None
    return Finding.of(
        size < LEAST_SAMPLE_SIZE,
        size,
        f"A task's evidence rests on about {size:.1f} effective draws.",
        "The estimator is starved, so the evidence is too low and the prior may be off.",
        "Use objective=PACOH(ImportanceSampling()), or more samples.",
    )


def divergences(exam: Examination) -> Finding | None:
    """NUTS's divergent transitions after its warm-up."""
    if "diverging" not in exam.chain.history:
        return None
    warm_up = exam.posterior.schedule.steps // 2
    flags = np.concatenate(
        [c.history.get("diverging", [])[warm_up:] for c in exam.posterior.chains]
    )
    seen = f"{flags.sum():,.0f} of {len(flags):,} transitions diverged."
    if fault := quality.diverged(flags.sum() / max(1, len(flags))):
        return Finding("warning", fault, flags.sum())
    return Finding("note" if flags.any() else "ok", seen, flags.sum())


def mixing(exam: Examination) -> Finding | None:
    """The fit's own verdict on a sampler, and then the highest R-hat."""
    posterior = exam.posterior
    if not posterior.method.is_sampler:
        return None
    z, _ = draws_by_chain(posterior, 1000, exam.seed)
    if not posterior.is_finished or z.shape[1] < 4:
        raise CannotCheckError("It needs a finished run of several draws.")
    r_hat = split_gelman_rubin(z.double()).nan_to_num(math.inf).max().item()
    seen = f"R-hat is at most {r_hat:.3g}."
    if fault := quality.unmixed(posterior.chains, posterior.schedule):
        return Finding("warning", f"{fault} {seen}", r_hat)
    cure = "Fit with more steps."
    return Finding.of(r_hat > _HIGHEST_R_HAT, r_hat, seen, "The chains have not mixed.", cure)


def chains(exam: Examination) -> Finding | None:
    """Whether independent runs predict alike."""
    runs = [chain for chain in exam.posterior.chains if chain.state.step]
    if len(runs) < 2:
        raise CannotCheckError("One run cannot show whether a restart agrees. Fit with chains=4.")
    share = exam.disagreement(runs)
    return Finding.of(
        share > _MOST_DISAGREEMENT,
        share,
        f"The predictions of {len(runs)} runs differ by {share:.0%} of their error.",
        "Restarts find different priors.",
        "Keep the chains, whose priors are pooled; and try more steps or a simpler model.",
    )


def has_spread(exam: Examination) -> bool:
    """Whether the fit is a guide or several particles, for an objective with a density."""
    method = exam.posterior.method
    has_particles = isinstance(method, SVGD) and method.particles > 1
    return exam.posterior.objective.fidelity != "surrogate" and (
        has_particles or method.has_density
    )


def _excused_if_large(exam: Examination, finding: Finding) -> Finding:
    if finding.status != "warning" or not exam.is_large:
        return finding
    advice = f"With {exam.size:,} unknowns that is usual: judge the fit by its predictions."
    return replace(finding, status="note", advice=advice)
