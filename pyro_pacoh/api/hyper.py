"""The learned distribution over priors, with all that can be asked of it."""

import os
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError, PacohError
from ..fitting import refit, resume
from ..inference.approximation import Approximation
from ..inference.method import Method, Schedule
from ..model.base import Model
from ..model.objectives import Objective
from ..model.temperatures import Temperatures
from ..posterior import storage
from ..posterior.archive import check_folder
from ..posterior.posterior import Posterior
from ..posterior.summary import by_member, summarise, units_note
from ..runtime.isolation import chosen_seed, isolated
from ..runtime.tracing import PyroModel, Sites
from ..tasks import Episodes, Tasks

if TYPE_CHECKING:
    from ..bounds import Bound, Certificate
    from ..diagnostics.checks.findings import Diagnosis
    from ..diagnostics.loo import LeaveOneOut

_MOST_FEATURES_TO_SAVE, _MOST_ROWS_TO_SAVE = 64, 50_000


@dataclass(frozen=True, eq=False, repr=False)
class HyperPosterior(Posterior):
    """A distribution over priors, learned from past tasks. Made by `fit` or `load`.

    It is a weighted mixture of `members`, of which a single model has one. It never changes:
    adapting and resuming return new objects.

    Attributes:
        calibration: what `calibrate` guarantees and assumes; None for the model's own intervals.
        interrupted: whether Ctrl-C ended the run that returned this object.
        stretch: the factor by which held-out forecasts corrected the members' spread.
    """

    # The methods import what they need, so that a prediction does not wait for ArviZ and SciPy.

    @property
    def members(self) -> "dict[str, HyperPosterior]":
        """Each member by name, as the posterior of a single model."""
        if self.stacking is None:
            return {self.leading_name: self}
        if "_members" not in vars(self):
            training = replace(self.training.forgetting("calibrate"), is_tuned=True)
            vars(self)["_members"] = {
                name: HyperPosterior.of(fit, training=training) for name, fit in self.fits.items()
            }
        return dict(vars(self)["_members"])

    @property
    def weights(self) -> pd.Series:
        """Each member's share in a prediction."""
        return pd.Series(self.shares, pd.Index(self.fits, name="member"), name="weight", copy=True)

    @property
    def leading(self) -> "HyperPosterior":
        """The heaviest member among those that PACOH trained."""
        return self.members[self.leading_name]

    @property
    def decisions(self) -> tuple[str, ...]:
        """What `Auto` read from the table, and which members it left out, in sentences."""
        return self.stacking.decisions if self.stacking else ()

    # The settings and the state of one model, which in a mixture is the leading member.

    @property
    def model(self) -> Model:
        """The model, bound to the data's columns and scaling."""
        return self.leading_fit.model

    @property
    def objective(self) -> Objective:
        """The objective, with the settings that the fit filled in."""
        return self.leading_fit.objective

    @property
    def method(self) -> Method:
        """The method that made the fit."""
        return self.leading_fit.method

    @property
    def temperatures(self) -> Temperatures:
        """λ and β."""
        return self.leading_fit.temperatures

    @property
    def power(self) -> float:
        """The power to which a new task's likelihood is raised."""
        return self.leading_fit.power

    @property
    def schedule(self) -> Schedule:
        """The steps and the learning rate."""
        return self.leading_fit.schedule

    @property
    def steps(self) -> int:
        """How many steps of the schedule were taken."""
        return self.leading_fit.steps

    @property
    def seed(self) -> int:
        """The seed that repeats the fit."""
        return self.leading_fit.seed

    @property
    def chains(self) -> tuple[Approximation, ...]:
        """The state of each independent run."""
        return self.leading_fit.chains

    @property
    def priors(self) -> Tensor:
        """The K priors that predictions mix, as unconstrained vectors, (K, D). See `phis`."""
        return self.leading_fit.priors

    @property
    def phis(self) -> Sites:
        """The priors that predictions mix: each site's K values, along a first axis."""
        return self.leading_fit.phis

    @property
    def guide(self) -> PyroModel:
        """The fit as a Pyro guide for `model.meta` and `model.generative`."""
        return self.leading_fit.guide

    # What was learned.

    @property
    def history(self) -> pd.DataFrame:
        """One row for each chain and step: the objective, and whatever else was recorded.

        A mixture has those of all members, and a column `member`.
        """
        if self.stacking is None:
            return self.leading_fit.history
        tables = (fit.history.assign(member=name) for name, fit in self.fits.items())
        return pd.concat(tables, ignore_index=True)

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """The mean, standard deviation and central interval of the readable hyper-parameters.

        They are in the model's units, and their spread is the method's. A mixture has each
        member's under its name, as "mixed.noise". See also `effects`.
        """
        from ..diagnostics.spread import spread_caveat
        from ..effects.draws import draws_to_summarise

        tables = {}
        for name, fit in self.fits.items():
            z, notes = draws_to_summarise(fit)
            with isolated(0), torch.no_grad():
                readable = fit.readable(z)
            table = summarise({site: each.cpu().numpy() for site, each in readable.items()}, level)
            units = units_note(fit.model, " For the data's units use effects().")
            table.attrs["notes"] += filter(None, [units, spread_caveat(fit), *notes])
            tables[self.prefix(name)] = table
        return by_member(tables)

    def effects(
        self, level: float = 0.9, *, tasks: Tasks | None = None, average: bool = False
    ) -> pd.DataFrame:
        """Named effects and variance components in the data's units: mean, stddev, lower, upper.

        `Linear` gives what a mixed model's summary does: the coefficients, their spreads and
        correlations between tasks, and the noise. Any other model gives each input's and
        covariate's average effect, and the shares of variance between groups, within them and in
        noise.

        Args:
            level: the probability that an interval holds.
            tasks: the training tasks, for a loaded prior that was saved without its effects.
            average: give the average effects and shares for `Linear` too.

        >>> import pyro_pacoh as pacoh
        >>> tasks = pacoh.datasets.Sinusoid().tasks()
        >>> posterior = pacoh.fit(pacoh.Linear(), tasks, steps=50, seed=0, progress=False)
        >>> list(posterior.effects().index)
        ['intercept', 'x', 'sd(intercept)', 'sd(x)', 'corr(intercept, x)', 'noise']
        """
        from ..effects.source import explain

        return explain(self, tasks, average).table(level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior to a file that `load` opens. An earlier file is replaced only whole.

        The file holds nothing for each row or task. A finished fit takes its `effects` along,
        unless it adapts to a task by optimisation, or is a `MetaModel` whose points depend on one
        another.
        """
        check_folder(Path(path))
        storage.save(replace(self, saved_effects=self._cheap_effects()), path)

    def _cheap_effects(self) -> dict[str, np.ndarray]:
        from ..effects.coefficients import has_coefficients
        from ..effects.source import AVERAGES, COEFFICIENTS, explain

        schema, effects = self.schema, dict(self.saved_effects)
        if schema.image_shape or schema.x_shape[0] + schema.n_covariates > _MOST_FEATURES_TO_SAVE:
            return effects
        if not self.is_finished or any(
            fit.adaptation(None).runs_a_method or fit.model.data.capabilities.predicts_after_context
            for fit in map(self.fits.__getitem__, self.used)
        ):
            return effects
        is_small = self.tasks is None or len(self.tasks.x) <= _MOST_ROWS_TO_SAVE
        is_at_hand = has_coefficients(self) and (is_small or COEFFICIENTS in vars(self))
        for name in (AVERAGES, COEFFICIENTS)[: 1 + is_at_hand]:
            # Whatever keeps a model from being explained must not keep it from being saved.
            with suppress(PacohError, RuntimeError, ValueError):
                effects[name] = explain(self, average=name == AVERAGES).to_array()
        return effects

    # Guarantees.

    def calibrate(self, tasks: Tasks | Episodes | pd.DataFrame, **options: Any) -> Self:
        """This posterior with intervals that cover at their level, even if the model is wrong.

        Fresh tasks, split as new ones will be, show how wide an interval must be, by hierarchical
        conformal prediction. Classes get sets of labels. Means, densities, quantiles and draws
        remain the model's. `calibration` says what is guaranteed; it is saved with the prior.

        Args:
            context_size, by, cluster, method, seed, progress: as in `certify`.
            training, assume_fresh: likewise; a loaded prior needs one of them.
            draws: random splits of each task, which make the widths a little steadier.

        >>> import pyro_pacoh as pacoh
        >>> world, use = pacoh.datasets.Sinusoid(), {"context_size": 3, "by": "x"}
        >>> line = pacoh.fit(pacoh.Linear(), world.tasks(), steps=50, seed=0, progress=False)
        >>> calibrated = line.calibrate(world.tasks(500, 10, seed=1), **use)
        >>> round(calibrated.evaluate(world.tasks(500, 10, seed=2), **use).coverage, 1)
        0.9
        """
        from ..bounds.conformal import calibrate

        if "level" in options:
            raise InputError(
                "One calibration serves every level. Give level= when you predict, not here."
            )
        return calibrate(self, tasks, **options)

    def certify(
        self, tasks: Tasks | Episodes | pd.DataFrame | None = None, **options: Any
    ) -> "Certificate":
        """Bound the expected loss on a new task, with confidence 1 − δ.

        Fresh tasks, which the fit has not seen, certify any predictor. Without them the training
        tasks do, if the method was VI and the scaling was fixed beforehand.

        Args:
            loss: a function `(prediction, y)` with values in [0, 1], or one of `pacoh.bounds`.
                By default a wrong class, or a miss of the 90% interval.
            context_size, by, method: as in `evaluate`. The certificate is for these alone. On
                ordered inputs, a split that is random only by default brings a warning.
            cluster: what is independent, if tasks are not: the name of a column, a mapping from
                task to cluster, or one label for each task. By default the groups of few-shot
                tasks, or a pooled column or part of the key whose levels are new; False for a
                result about these same levels, or this same pool of examples.
            inequality: for fresh tasks, "betting", which gains where tasks differ little, or "kl".
                By default betting, unless each task has only one true-or-false outcome.
            delta: the chance that the certificate is false; 0.05 by default.
            on: "training" if `tasks` are the training tasks, as a loaded prior needs them.
            draws: passes over the tasks, each with its own random split and, on the training
                tasks, its own prior. By default 1 on fresh tasks, and 8 on the training tasks.
            training: for a loaded prior, the training tasks against which fresh ones are checked.
            assume_fresh: skip the check that the fit has not seen the tasks.
            seed: for the splits and draws. Choose it beforehand, as trying several costs δ.
            progress: show a bar, if this takes over two seconds.
        """
        from ..bounds.certificate import certify

        return certify(self, tasks, **options)

    def bound(self, tasks: Tasks | None = None, **options: Any) -> "Bound":
        """The papers' bound on the training tasks, which a loaded prior needs again as `tasks`.

        It has the conditions of `certify` on the training tasks, and is far looser.

        Args:
            loss: as in `certify`, but of a single hypothesis. It may be unbounded, given `tails`.
            learner: "likelihood" for the fit's Gibbs posteriors, or "loss" for those of the loss
                itself, which gives the Gibbs form.
            context_size, alpha: the subset bound at this m′, and its α; by default β·m′/m.
            lam, beta: √n and √m̄ by default. Lists are searched, and share δ.
            delta, tails, size_gap, as_published: as in `bounds.meta_bound`.
            draws, samples, seed: priors drawn from 𝒬, and hypotheses for each prior and task.
        """
        from ..bounds.fitted import posterior_bound

        return posterior_bound(self, tasks, **options)

    # Whether to trust it. A loaded posterior takes its training tasks again as `tasks`.

    def to_arviz(
        self,
        tasks: Tasks | None = None,
        *,
        draws: int = 500,
        seed: int | None = 0,
        latents: bool | None = None,
    ) -> Any:
        """The fit as ArviZ data, with up to `draws` for each chain; particles are never repeated.

        `log_likelihood` holds each task's unweighted ln Z. Without the training tasks, the groups
        that need data are left out. `latents` says whether `posterior` holds the training tasks'
        own latents along the dimension "task"; by default it does unless that would be slow, and
        then the predictive groups have fewer draws too. `posterior_predictive` follows those
        latents, and `predictions` has draws for new tasks.
        """
        from ..diagnostics.arviz_data import to_arviz

        return to_arviz(self.with_tasks(tasks), draws, seed, latents)

    def diagnose(
        self,
        tasks: Tasks | None = None,
        *,
        held_out: Tasks | Episodes | None = None,
        refit: bool = True,
        seed: int | None = 0,
        progress: bool = True,
    ) -> "Diagnosis":
        """Check the fit, and say in plain words what looks wrong and what to try.

        Overfitting and coverage are judged on `held_out` tasks. Without any, and if `refit`, the
        fit is repeated with a third of its tasks held out.
        """
        from ..diagnostics.checks.diagnosis import diagnose
        from ..diagnostics.checks.examination import Examination

        exam = Examination(self.with_tasks(tasks), held_out, refit, chosen_seed(seed))
        return diagnose(exam, progress)

    def loo(
        self, tasks: Tasks | None = None, *, draws: int | None = None, seed: int | None = 0
    ) -> "LeaveOneOut":
        """Leave one task out without refitting: elpd_i = ln( E Z_i^(1 − w_i) / E Z_i^(−w_i) ).

        Unlike `arviz.loo` it allows for the task's weight w_i, and corrects a guide's draws. A
        mixture is refitted as a whole, in 3 folds.
        By default there are 2,000 `draws`, falling to 400 between 500 and 2,500 tasks.
        """
        from ..diagnostics.loo import loo

        return loo(self.with_tasks(tasks), draws, seed)

    def with_reference(
        self,
        held_out: Tasks | Episodes | None = None,
        *,
        by: str = "random",
        folds: int = 3,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> "HyperPosterior":
        """This posterior with the scores that `check_shift` needs. They are saved with it.

        They come from `held_out` tasks, or else from the training tasks by refitting in `folds`.
        `by` says how new contexts arise, as in `Tasks.split_points`.
        """
        from ..diagnostics.shift import reference_of

        return replace(
            self, reference=reference_of(self, held_out, by, folds, seed, executor, progress)
        )

    @property
    def has_reference(self) -> bool:
        """Whether `check_shift` can be used."""
        return self.reference is not None

    def check_shift(
        self, contexts: Tasks | Episodes, *, level: float = 0.05, seed: int | None = 0
    ) -> pd.DataFrame:
        """For each new task, whether its context is unlike those of the reference tasks.

        `p_value` ranks its evidence among theirs at the same size, and `shifted` is p ≤ `level`:
        missing where the context is empty or the references are too few for that level.
        """
        from ..diagnostics.shift import check_shift

        return check_shift(self, contexts, level, seed)

    def resume(self, tasks: Tasks | None = None, **options: Any) -> "HyperPosterior":
        """Take the remaining steps of the schedule. A loaded posterior needs its tasks again.

        The options are those of `fit` that steer a run: `progress`, `stop_after`, `validation`,
        `patience`, `checkpoint`, `executor` and `distributed`. All else stays as the fit began.
        """
        return public(resume(self, tasks, options))

    def refit(self, tasks: Tasks, **options: Any) -> "HyperPosterior":
        """Fit the same model to other tasks, starting from this fit, in a fraction of the steps.

        The result rests on `tasks` alone, so give the earlier tasks too if they still count. Their
        units, dates and levels may differ from those before. The options are those of `fit`, but
        for the model, the method and the scaling. `Auto` reads the table anew, and starts afresh.
        """
        return public(refit(self, tasks, options))


class StackedPosterior(HyperPosterior):
    """The mixture that fitting `Auto` makes. Print it for its decisions and weights."""


def public(posterior: Posterior) -> HyperPosterior:
    """The posterior with all that can be asked of it."""
    kind = StackedPosterior if posterior.stacking else HyperPosterior
    return kind(**{field.name: getattr(posterior, field.name) for field in fields(Posterior)})
