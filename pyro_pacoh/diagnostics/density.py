"""The hyper-posterior's density, and the terms that make it, at given vectors z."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..posterior import simulation
from ..posterior.fit import Fit
from ..runtime.isolation import child_seed, isolated, seeded
from ..runtime.tracing import Run, RunAt
from ..tasks import Batch, Tasks, group_by_size
from ..tasks.splitting import spaced
from .known_tasks import training_tasks

# Points in one batched call, counted once for each φ. It bounds memory.
_POINTS_AT_ONCE, _EXACT_POINTS_AT_ONCE = 2**14, 2**17
_ROWS_IN_A_MATRIX = 64  # a larger task may need more memory for each point


class Density(NamedTuple):
    """The log density at S vectors, up to a constant.

    Attributes:
        terms: (S, n), each task's term before its weight: ln Z for PACOH.
        log_density: (S,), the hyper-prior plus the weighted terms.
        score: (S, D), its gradient; zero unless that was asked for.
    """

    terms: np.ndarray
    log_density: np.ndarray
    score: np.ndarray


def evenly(tasks: Tasks, most: int) -> Tasks:
    """At most `most` of the tasks, evenly spaced."""
    return tasks if len(tasks) <= most else tasks[spaced(len(tasks), most)]


def task_weights(posterior: Fit, tasks: Tasks) -> np.ndarray:
    """w_i for each task."""
    return posterior.temperatures.weights(torch.from_numpy(tasks.sizes).double()).numpy()


def log_jacobians(posterior: Fit, tasks: Tasks) -> np.ndarray:
    """What turns each task's term from the model's units into the data's."""
    powers = posterior.temperatures.powers(torch.from_numpy(tasks.sizes).double()).numpy()
    return powers * np.bincount(tasks.owners, simulation.log_jacobians(posterior.model, tasks))


def log_hyper_prior(posterior: Fit, z: Tensor) -> Tensor:
    """ln 𝒫 at each row of z, Jacobian included."""

    def one(row: Tensor) -> Tensor:
        run = RunAt(row)
        run.call(posterior.model.hyper_prior)
        return run.log_joint()

    return posterior.model.hypotheses.over(one, z)


def draw_hyper_prior(posterior: Fit, count: int, seed: int | None) -> Tensor:
    """Vectors z, (count, D), drawn before any task is seen."""
    model = posterior.model

    def one(_: Tensor) -> Tensor:
        run = Run()
        run.call(model.hyper_prior)
        return run.unconstrained()

    with isolated(seed), torch.no_grad():
        return model.hypotheses.independently(one, torch.arange(count)).to(**model.data.like)


def blocks(
    posterior: Fit, tasks: Tasks, draws: int, *, pad: bool | None = None
) -> Iterator[tuple[slice, np.ndarray, Batch]]:
    """Cover draws × tasks with pieces that fit in memory: rows of draws, positions, the batch."""
    model = posterior.model
    pad = model.hypotheses.can_pad if pad is None else pad
    most = _EXACT_POINTS_AT_ONCE if model.is_exact else _POINTS_AT_ONCE
    for positions in group_by_size(tasks.sizes, pad=pad, max_points=most // 8):
        batch = model.data.batch(tasks, positions)
        points = max(batch.mask.numel(), batch.x.numel() // 16, 1)
        step = max(1, most // (points * max(1, batch.mask.shape[1] // _ROWS_IN_A_MATRIX)))
        for start in range(0, draws, step):
            yield slice(start, start + step), positions, batch


def density(
    posterior: Fit,
    z: Tensor,
    seed: int = 0,
    *,
    most: int | None = None,
    gradient: bool = False,
) -> Density:
    """The density at the rows of z. With `most`, from so many tasks, scaled up to all n.

    An estimator gets the same random numbers for every row, so that its noise largely cancels
    from the differences between them.
    """
    model, temperatures = posterior.model, posterior.temperatures
    most = most or temperatures.tasks
    tasks, chosen = evenly(training_tasks(posterior), most), spaced(temperatures.tasks, most)
    weights = task_weights(posterior, tasks) * temperatures.tasks / len(tasks)
    terms, score = np.empty((len(z), len(tasks))), torch.zeros_like(z)

    def one(row: Tensor, batch: Batch, positions: Tensor) -> Tensor:
        phi = RunAt(row).call(model.hyper_prior)
        phi = {name: value.to(**model.data.like) for name, value in phi.items()}
        return posterior.objective(model, model.for_tasks(phi, positions), batch, temperatures)

    def slope(value: Tensor, at: Tensor) -> Tensor | float:
        wanted = gradient and value.requires_grad
        return torch.autograd.grad(value.sum(), at)[0] if wanted else 0.0

    with isolated(seed), torch.set_grad_enabled(gradient):
        for rows, positions, batch in blocks(posterior, tasks, len(z)):
            at = z[rows].detach().requires_grad_(gradient)
            with seeded(child_seed(seed, int(positions[0]))):
                own = partial(one, batch=batch, positions=torch.from_numpy(chosen[positions]))
                values = model.hypotheses.over(own, at)
            terms[rows, positions] = values.detach().cpu().numpy()
            score[rows] += slope(values @ values.new_tensor(weights[positions]), at)
        at = z.detach().requires_grad_(gradient)
        log_prior = log_hyper_prior(posterior, at)
        score += slope(log_prior, at)
    log_density = log_prior.detach().cpu().numpy() + terms @ weights
    return Density(terms, log_density, score.double().cpu().numpy())


def draws_by_chain(posterior: Fit, count: int, seed: int | None) -> tuple[Tensor, np.ndarray]:
    """z of shape (chains, S, D) and the guide's log density. Particles are never repeated."""
    with isolated(seed), torch.no_grad():
        drawn = [chain.draw(count) for chain in posterior.chains if chain.state.step]
        drawn = drawn or [chain.draw(count) for chain in posterior.chains]
    shortest = min(len(z) for z, _ in drawn)  # an interrupted sampler's last chain
    z, log_guide = (torch.stack([each[i][:shortest] for each in drawn]) for i in (0, 1))
    return z, log_guide.double().cpu().numpy()
