"""The training tasks, for questions that cannot be answered without them."""

from ..errors import InputError
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..tasks import Tasks


def training_tasks(posterior: Fit | Posterior) -> Tasks:
    """Those of a fit, which a loaded one has only after `with_tasks`."""
    if posterior.tasks is None:
        raise InputError("A saved prior holds no training data. Pass its training tasks as tasks=.")
    return posterior.tasks
