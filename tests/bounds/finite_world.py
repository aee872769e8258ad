"""An environment so small that every true risk is a finite sum. Plain NumPy throughout.

There are 3 kinds of task, 3 kinds of point, 5 hypotheses and 12 priors, with a uniform hyper-prior.
"""

import itertools
from functools import cache

import numpy as np
from scipy.special import logsumexp, rel_entr, softmax

_rng = np.random.default_rng(0)
LOSS = np.vstack([np.eye(3), [0.9, 0.0, 0.1], [0.5, 0.5, 0.5]])  # (hypothesis, point)
POINTS = np.array([[0.6, 0.3, 0.1], [0.4, 0.2, 0.4], [0.3, 0.5, 0.2]])  # (task, point)
PRIORS = _rng.dirichlet(np.full(5, 0.7), 12)  # (prior, hypothesis)
TRUE_LOSS = POINTS @ LOSS.T  # (task, hypothesis)


def draw(rng, n, m):
    """The kinds of n tasks, and their points, (n, m)."""
    kinds = rng.integers(3, size=n)
    return kinds, (rng.random((n, m, 1)) > POINTS[kinds].cumsum(1)[:, None, :2]).sum(-1)


def empirical(points):
    """L̂ of each task and hypothesis."""
    return LOSS.T[points].mean(1)


def gibbs(points, beta):
    """Q of shape (prior, task, hypothesis), its KL from the prior, and ln Z."""
    logits = np.log(PRIORS)[:, None] - beta * empirical(points)
    posterior = softmax(logits, -1)
    return posterior, rel_entr(posterior, PRIORS[:, None]).sum(-1), logsumexp(logits, -1)


def all_samples(m):
    """Every sample of m points, and its probability under each kind of task."""
    samples = np.array(list(itertools.product(range(3), repeat=m)))
    return samples, POINTS[:, samples].prod(-1)


@cache
def risk(m, beta):
    """R(P) of each prior, for Gibbs posteriors of m points."""
    samples, chances = all_samples(m)
    return np.einsum("psh,ts,th->p", gibbs(samples, beta)[0], chances, TRUE_LOSS) / 3


def hyper_kl(hyper_posterior):
    return rel_entr(hyper_posterior, 1 / len(PRIORS)).sum()
