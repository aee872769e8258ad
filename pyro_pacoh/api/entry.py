"""The two ways to a posterior: fitting one, and loading one."""

import os
from concurrent.futures import Executor

import torch

from .. import fitting
from ..fitting.start import Learner
from ..inference.names import MethodLike
from ..model.base import Model
from ..model.objectives import Objective
from ..posterior import storage
from ..posterior.guards import warn_of_outliers
from ..tasks import Episodes, Scaling, Tasks
from .hyper import HyperPosterior, public


def fit(
    model: Model | Learner,
    tasks: Tasks,
    method: MethodLike | None = None,
    *,
    objective: str | Objective | None = None,
    context_size: int | None = None,
    lam: float | str | None = None,
    beta: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    decay: str = "cosine",
    batch_size: int | None = None,
    chains: int | None = None,
    scaling: Scaling | Tasks | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int | None = None,
    progress: bool = True,
    stop_after: int | None = None,
    validation: Tasks | Episodes | None = None,
    patience: int = 5,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    distributed: bool = False,
) -> HyperPosterior:
    """Learn a distribution over priors: 𝒬(φ) ∝ 𝒫(φ) exp(Σ w_i ln Z_i(φ)), w_i = λ/(nβ_i + λ).

    A setting left at None takes the value that suits the model. Ctrl-C ends the fit early and
    returns the steps so far, with a warning.

    Args:
        model: `Auto()`, `GP()`, `Linear()`, `BNN()`, or a `MetaModel` of your own Pyro functions.
        method: "map", "vi", "svgd", "nuts", a settings object such as `SVGD(particles=20)`, an
            autoguide's class, or a Pyro guide. A poor result comes with an `ApproximationWarning`.
        objective: what a task says about φ, by name or as a settings object; by default "pacoh".
        context_size: the size of the subsets, for an objective that takes them.
        lam: λ; a number, `math.inf`, "n" or "sqrt(n)".
        beta: β; by default each task's own size.
        steps, learning_rate, decay: the schedule. The rate is in units of the hyper-prior's
            spread, and `decay` is "cosine" or "constant". By default more tasks get more steps.
        batch_size: tasks in one step. The target does not depend on it.
        chains: independent runs, whose priors are pooled.
        scaling: units for the model that are fixed beforehand, not learned from `tasks`; or other
            tasks, from which the model takes its units and all else that it reads off the data.
        seed: the same seed gives the same fit. The one used is `posterior.seed`.
        stop_after: pause after this step; `posterior.resume()` goes on.
        validation: other tasks, scored 20 times in the schedule. The best state is kept, and the
            fit stops after `patience` scores without a better one.
        checkpoint: a file to which the fit so far is saved, 20 times in the schedule. While a
            finished prior is there, an unfinished fit goes beside it, to NAME.partial.pacoh.
        executor: a `concurrent.futures` executor for the chains, or for `Auto`'s members. Without
            one they share this machine's cores.
        distributed: share each step's tasks among the processes of `torch.distributed`, which
            must all make this same call.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(pacoh.Linear(), tasks, steps=50, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).mean.shape
    (2,)
    """
    if isinstance(tasks, Tasks):  # anything else is refused below
        warn_of_outliers(tasks)
    choices = fitting.Choices(
        method, objective, context_size, lam, beta, steps, learning_rate, decay, batch_size, chains,
        scaling, dtype, device, seed,
    )  # fmt: skip
    options = fitting.Options(
        progress, stop_after, validation, patience, checkpoint, executor, distributed
    )
    return public(fitting.warn_if_poor(fitting.fit(model, tasks, choices, options)))


def load(
    path: str | os.PathLike[str],
    *,
    model: Model | Learner | None = None,
    method: MethodLike | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> HyperPosterior:
    """Open a saved prior. It needs no training data, and runs no code from the file.

    Args:
        model: the model again, if it holds your own code: a `MetaModel`, or a ready model with
            your own network or kernel. For `Auto`, the `Auto` that had it among `extra`.
        method: your own guide or method again, to resume the fit, unless it was registered.
        dtype, device: where to compute; by default in the saved precision, on the CPU.
    """
    return public(storage.load(path, model, dtype, device, method))
