"""A posterior's explanations: worked out from its tasks, or read from what was saved with it."""

from ..diagnostics.known_tasks import training_tasks
from ..posterior.posterior import Posterior
from ..tasks import Tasks
from .averages import average_effects
from .coefficients import coefficients, has_coefficients
from .explanation import Explanation

COEFFICIENTS, AVERAGES = "coefficients", "averages"


def explain(posterior: Posterior, tasks: Tasks | None = None, average: bool = False) -> Explanation:
    """Each explanation is worked out only once."""
    known = posterior.with_tasks(tasks)
    name = COEFFICIENTS if has_coefficients(posterior) and not average else AVERAGES
    if name in posterior.saved_effects:
        return Explanation.from_array(posterior.saved_effects[name])
    if name not in (kept := vars(posterior)):
        tasks = training_tasks(known)
        kept[name] = (
            average_effects(known, tasks) if name == AVERAGES else coefficients(known.leading_fit)
        )
    return kept[name]
