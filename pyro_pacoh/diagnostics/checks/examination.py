"""A fit under examination: the measurements that several checks share, each made once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...fitting import _target
from ...inference.approximation import Approximation
from ...inference.map import MAP
from ...inference.method import GradientMethod, Schedule, State
from ...inference.training import Watch, train
from ...posterior.hyper import HyperPosterior, draw_from
from ...runtime.isolation import isolated
from ...tasks import Episodes, Tasks
from ..density import Density, density, evenly, log_hyper_prior
from ..metrics import Scores, as_episodes, predictions
from ..selection.folds import fit_quietly, options_of

# Above this many unknowns no guide or handful of particles matches the hyper-posterior.
_LARGE = 50
_POINTS_FOR_THE_DENSITY = 20_000
_TASKS_TO_SCORE, _TASKS_TO_PREDICT = 200, 32
_PROBE_STEPS, _PROBE_RATE = 100, 0.3
_DRAWS_WITH_SCORES = 100


class CannotCheckError(Exception):
    """A check that applies to the fit lacks something. The message says what."""


@dataclass(frozen=True, eq=False)
class Examination:
    """See `HyperPosterior.diagnose` for the attributes."""

    posterior: HyperPosterior
    held_out: Tasks | Episodes | None
    refit: bool
    seed: int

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

    @cached_property
    def affordable(self) -> Tasks:
        """The training tasks, or so many of them that the density stays cheap."""
        return evenly(self.tasks, max(8, int(_POINTS_FOR_THE_DENSITY / self.tasks.sizes.mean())))

    def draw(self, chain: Approximation, count: int) -> tuple[Tensor, np.ndarray]:
        with isolated(self.seed), torch.no_grad():
            z, log_guide = chain.draw(count)
        return z, log_guide.double().cpu().numpy()

    def exact_density(self, z: Tensor, gradient: bool = False) -> Density:
        """The density on all tasks: on a sample of them its mode would lie elsewhere."""
        if len(self.affordable) < len(self.tasks):
            raise CannotCheckError(
                f"It needs the density on all tasks, which is too slow for {len(self.tasks.x):,} "
                "points. Check a fit to a sample of the tasks."
            )
        return density(self.posterior, z, self.tasks, self.seed, gradient)

    @cached_property
    def scored_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Draws or particles, and the gradient of the log density at each; both (S, D)."""
        z, _ = self.draw(self.chain, _DRAWS_WITH_SCORES // (4 if self.is_large else 1))
        return z.double().cpu().numpy(), self.exact_density(z, gradient=True).score

    # Probes: a few more steps from where the fit ended.

    @cached_property
    def probe_start(self) -> Approximation:
        """The first chain, or for a sampler its mean, ready to take steps."""
        chain = replace(self.chain, history={})
        if isinstance(chain.method, GradientMethod):
            return replace(chain, state=State.at(chain.state.parameters))
        mean = chain.state.parameters.mean(0, keepdim=True)
        return replace(chain, method=MAP(), state=State.at(mean))

    @cached_property
    def continued(self) -> Approximation:
        return self.probe(1.0)

    def probe(self, power: float) -> Approximation:
        """Go on with the hyper-prior raised to `power`. All probes share their random numbers."""
        posterior, start = self.posterior, self.probe_start
        schedule = Schedule(_PROBE_STEPS, _PROBE_RATE * posterior.schedule.learning_rate)
        with isolated(self.seed):
            target = _target(posterior, self.tasks, start.method, (start.centre, start.spread))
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
        ((prediction, query),) = predictions(posterior, episodes, seed=self.seed)
        y, scale = query.y.numpy(), posterior.model.data.scaling.y_scale.numpy()
        if prediction.kind == "classes":
            shares = prediction.probabilities
            return shares - (y[..., None] == np.arange(shares.shape[-1]))
        return (prediction.mean - y) / scale

    @cached_property
    def seen_and_unseen(self) -> tuple[Scores, Scores]:
        """One fit's scores on its own training tasks and on others, with contexts of one size."""
        self._need_predictions()
        posterior, seen, unseen = self.posterior, self.tasks, self.held_out
        if unseen is None:
            if not self.refit or len(seen) < 2:
                raise CannotCheckError("It needs tasks that were not fitted. Pass held_out=.")
            seen, unseen = seen.split(1 / 3, self.seed)
            options = options_of(posterior, len(seen))
            if posterior.method.is_sampler:  # a sampler is too slow to repeat for this
                options |= dict.fromkeys(("method", "steps", "stop_after"))
            posterior = fit_quietly(options, seen, self.seed)
        seen = evenly(seen, _TASKS_TO_SCORE)
        if isinstance(unseen, Episodes):
            size = int(np.median(posterior.conformed(unseen.context).sizes))
            own = seen.split_points(np.minimum(size, seen.sizes - 1), seed=self.seed)
            others = Episodes(*(evenly(part, _TASKS_TO_SCORE) for part in unseen))
        else:
            unseen = evenly(posterior.conformed(unseen), _TASKS_TO_SCORE)
            own, others = (as_episodes(each, None, "random", self.seed) for each in (seen, unseen))
        return posterior.evaluate(own, seed=self.seed), posterior.evaluate(others, seed=self.seed)

    def _need_predictions(self) -> None:
        if reason := self.posterior.model.data.facts.get("cannot_predict"):
            raise CannotCheckError(f"The model cannot predict. {reason}")
