"""A fit under examination: the measurements that several checks share, each made once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...fitting import target_of
from ...fitting.folds import fit_quietly, options_of
from ...inference.approximation import Approximation
from ...inference.laplace import Gaussian, GaussianMethod
from ...inference.map import MAP
from ...inference.method import GradientMethod, Schedule, State
from ...inference.training import Watch, train
from ...posterior.fit import Fit, draw_from
from ...posterior.posterior import Posterior
from ...posterior.scores import Scores, as_episodes, evaluate, predictions
from ...runtime.isolation import isolated
from ...tasks import Episodes, Tasks
from ..density import Density, density, evenly, log_hyper_prior

# Above this many unknowns no guide or handful of particles matches the hyper-posterior.
_LARGE = 50
_POINTS_FOR_THE_DENSITY = 20_000
_TASKS_TO_SCORE, _TASKS_TO_PREDICT = 200, 32
_PROBE_STEPS, _PROBE_RATE = 100, 0.3
_DRAWS_WITH_SCORES, _FIXED_POINT_STEPS = 100, 8


class CannotCheckError(Exception):
    """A check that applies to the fit lacks something. The message says what."""


@dataclass(frozen=True, eq=False)
class Examination:
    """See `HyperPosterior.diagnose` for the attributes."""

    whole: Posterior
    held_out: Tasks | Episodes | None
    refit: bool
    seed: int
    member: str | None = None

    @cached_property
    def posterior(self) -> Fit:
        """The one model whose inference is examined. Predictions are those of the `whole`."""
        return self.whole.fits[self.member or self.whole.leading_name]

    @property
    def tasks(self) -> Tasks:
        if self.posterior.tasks is None:
            raise CannotCheckError("A saved prior holds no training data. Pass them as tasks=.")
        return self.posterior.tasks

    @property
    def chain(self) -> Approximation:
        """The run that is examined where one will do."""
        return self.posterior.chains[0]

    @property
    def size(self) -> int:
        """D, the number of unknowns in φ."""
        return self.chain.centre.shape[-1]

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE

    @property
    def affordable(self) -> int:
        """On how many tasks the density stays cheap."""
        return max(8, int(_POINTS_FOR_THE_DENSITY / self.tasks.sizes.mean()))

    def draw(self, chain: Approximation, count: int) -> tuple[Tensor, np.ndarray]:
        with isolated(self.seed), torch.no_grad():
            z, log_guide = chain.draw(count)
        return z, log_guide.double().cpu().numpy()

    def exact_density(self, z: Tensor, gradient: bool = False) -> Density:
        """The density on all tasks: on a sample of them its mode would lie elsewhere."""
        if self.affordable < len(self.tasks):
            raise CannotCheckError(
                f"It needs the density on all tasks, which is too slow for {len(self.tasks.x):,} "
                "points. Check a fit to a sample of the tasks."
            )
        return density(self.posterior, z, self.seed, gradient=gradient)

    @cached_property
    def scored_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Draws or particles, and the gradient of the log density at each; both (S, D)."""
        z, _ = self.draw(self.chain, _DRAWS_WITH_SCORES // (4 if self.is_large else 1))
        return z.double().cpu().numpy(), self.exact_density(z, gradient=True).score

    # Probes: a few more steps from where the fit ended.

    @cached_property
    def probe_start(self) -> Approximation:
        """The first chain ready to take steps, or its mean if its method takes none."""
        chain = replace(self.chain, history={})
        if isinstance(chain.method, GradientMethod):
            return replace(
                chain, state=State.at(chain.state.parameters)._replace(tuning=chain.state.tuning)
            )
        mean = (self.draw(chain, 1000)[0].mean(0) - chain.centre) / chain.spread
        return replace(chain, method=MAP(), state=State.at(mean))

    @cached_property
    def continued(self) -> Approximation:
        return self.probe(1.0)

    def before_and_after(self, power: float) -> list[Approximation]:
        """The fit as it goes on, and as it does with the hyper-prior raised to `power`.

        A Gaussian's covariance says how its mode moves, so that needs no pass over the tasks.
        """
        chain, method = self.chain, self.chain.method
        if not isinstance(method, GaussianMethod) or method.family is not Gaussian:
            return [self.continued, self.probe(power)]
        mode, root, _ = Gaussian.of(chain.state.parameters)
        moved = mode
        with isolated(self.seed), torch.enable_grad():
            for _ in range(_FIXED_POINT_STEPS):
                u = moved.detach().requires_grad_()
                log_prior = log_hyper_prior(self.posterior, chain.centre + chain.spread * u)
                (score,) = torch.autograd.grad(log_prior.sum(), u)
                moved = mode + (power - 1) * score @ root.mT @ root
        return [replace(chain, method=MAP(), state=State.at(u)) for u in (mode, moved)]

    def probe(self, power: float) -> Approximation:
        """Go on with the hyper-prior raised to `power`. All probes share their random numbers."""
        posterior, start = self.posterior, self.probe_start
        schedule = Schedule(_PROBE_STEPS, _PROBE_RATE * posterior.schedule.learning_rate)
        with isolated(self.seed):
            posterior = replace(posterior, tasks=self.tasks)
            target = target_of(posterior, start.method, (start.centre, start.spread))
            log_joint = target.log_joint
            if power != 1:
                target = replace(
                    target,
                    log_joint=lambda z: log_joint(z) + (power - 1) * log_hyper_prior(posterior, z),
                )
            return train(start, target, schedule, self.seed, Watch())

    # Predictions.

    def disagreement(self, chains: Sequence[Approximation]) -> float:
        """The typical gap between two runs' predictions, as a share of their typical error.

        It is the larger of that with no context and that with half of a task as its context.
        """
        tasks, shares = evenly(self.tasks, _TASKS_TO_PREDICT), []
        for context_size in (0, 0.5):
            episodes = tasks.split_points(context_size, seed=self.seed)
            errors = np.stack([self._errors(chain, episodes) for chain in chains])
            gap, error = 2 * errors.var(0, ddof=1).mean(), np.square(errors).mean()
            shares.append(np.sqrt(gap / error) if error else 0.0)
        return float(max(shares))

    def _errors(self, chain: Approximation, episodes: Episodes) -> np.ndarray:
        self._need_predictions()
        with isolated(self.seed):
            priors = draw_from((chain,), len(self.posterior.priors))
        posterior = replace(self.posterior, chains=(chain,), priors=priors)
        ((prediction, query),) = predictions(Posterior.of(posterior), episodes, seed=self.seed)
        y, scale = query.y.numpy(), posterior.model.data.scaling.y_scale.numpy()
        known = np.asarray(query.extras.get("observed", np.ones(y.shape, bool)))
        if prediction.kind == "classes":
            shares = prediction.probabilities
            return (shares - (y[..., None] == np.arange(shares.shape[-1])))[known]
        return ((prediction.mean - y) / scale)[known]

    @cached_property
    def judged(self) -> tuple[Posterior, Tasks | Episodes]:
        """The fit and the held-out tasks; without any, a refit and the tasks that it left out."""
        self._need_predictions()
        if self.held_out is not None:
            return self.whole, self.held_out
        if len(self.tasks) < 2 or not self.refit:
            raise CannotCheckError("It needs tasks that were not fitted. Pass held_out=.")
        seen, unseen = self.tasks.split(1 / 3, self.seed)
        options = options_of(self.whole, len(seen))
        if (
            "method" in options and self.whole.leading_fit.method.is_sampler
        ):  # too slow to repeat for this
            options |= dict.fromkeys(("method", "steps", "stop_after"))
        return fit_quietly(options, seen, self.seed), unseen

    @cached_property
    def unseen_scores(self) -> Scores:
        posterior, held_out = self.judged
        episodes = as_episodes(held_out, None, "random", self.seed)
        some = Episodes(*(evenly(part, _TASKS_TO_SCORE) for part in episodes))
        return evaluate(posterior, some, seed=self.seed)

    @cached_property
    def seen_scores(self) -> Scores:
        """Those of the judged fit on its own training tasks, with contexts of the same size."""
        posterior, held_out = self.judged
        seen = evenly(posterior.tasks or self.tasks, _TASKS_TO_SCORE)
        size = np.median(as_episodes(held_out, None, "random", self.seed).context.sizes)
        episodes = seen.split_points(np.minimum(int(size), seen.sizes - 1), seed=self.seed)
        return evaluate(posterior, episodes, seed=self.seed)

    def _need_predictions(self) -> None:
        if reason := self.posterior.model.data.capabilities.cannot_predict:
            raise CannotCheckError(f"The model cannot predict. {reason}")
        if self.posterior.model.data.capabilities.mixes_rows:
            raise CannotCheckError("The model cannot predict other rows than a context's own.")
