"""The error of the first-order gradients on a linear model, where the exact ones are known.

python -m benchmarks.few_shot.bias
"""

import numpy as np

from pyro_pacoh import PACMAML, FirstOrderPACOH
from tests import conjugate
from tests.few_shot.support import FirstPoints, terms_and_gradients
from tests.few_shot.test_pacmaml import CONTEXT, LANGEVIN, second_bound, slope


def compare(objective, tasks, truth):
    """The median over tasks of the relative error, and of the cosine with the exact gradient."""
    found = terms_and_gradients(conjugate.model(), objective, tasks)[1]
    exact = np.array([slope(lambda center, task=task: truth(center, *task)) for task in tasks])
    error, length, own = (np.linalg.norm(each, axis=1) for each in (found - exact, exact, found))
    cosine = (found * exact).sum(1) / (length * own)
    return f"error {np.median(error / length):.3f}, cosine {np.median(cosine):.3f}"


if __name__ == "__main__":
    for size in (CONTEXT, 2 * CONTEXT, 4 * CONTEXT, 10 * CONTEXT):
        tasks = conjugate.tasks([size] * 100)
        first = compare(FirstOrderPACOH(LANGEVIN), tasks, conjugate.log_evidence)
        second = compare(PACMAML(LANGEVIN, FirstPoints(CONTEXT)), tasks, second_bound)
        print(f"m = {size}, m′ = {CONTEXT}   dW1/dp: {first}   dW2/dp: {second}", flush=True)
