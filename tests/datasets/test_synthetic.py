import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression

from pyro_pacoh import InputError, datasets


@pytest.mark.parametrize(
    ("environment", "n", "m", "d"),
    [
        (datasets.Sinusoid(), 20, 5, 1),
        (datasets.Cauchy(), 20, 20, 2),
        (datasets.NoisySinusoids(), 200, 5, 1),
        (datasets.Sinc(), 20, 20, 2),
        (datasets.ShiftedSinusoids(), 20, 5, 1),
        (datasets.Logistic(), 64, 5, 2),
    ],
)
def test_sizes_and_seeds(environment, n, m, d):
    tasks = environment.tasks()
    context, query = environment.episodes(3, seed=0)
    assert tasks.batch().x.shape == (n, m, d)
    assert (context.batch().x.shape, query.batch().x.shape) == ((3, m, d), (3, 200, d))
    assert tasks.schema == query.schema
    assert torch.equal(tasks.y, environment.tasks().y)
    assert not torch.equal(tasks.x, environment.tasks(seed=1).x)
    assert not np.isin(query.x, tasks.x).any()
    with pytest.raises(InputError, match="n must be"):
        environment.tasks(0)


@pytest.mark.parametrize(("cosine", "wave"), [(False, np.sin), (True, np.cos)])
def test_sinusoid_oracle_against_importance_sampling(cosine, wave):
    environment = datasets.Sinusoid(cosine)
    context, _ = episodes = environment.episodes(1, context_size=3, query_size=4)
    rng, size = np.random.default_rng(0), (400_000, 1)
    a, b = rng.uniform(0.7, 1.3, size), rng.normal(0, 0.1, size)
    c, s = rng.normal(5, 0.1, size), rng.normal(0.5, 0.2, size)
    seen, new = (s * x + a * wave(1.5 * (x - b)) + c for x in (t.x.numpy().T for t in episodes))
    weights = softmax(-((seen - context.y.numpy()) ** 2).sum(1) / (2 * 0.1**2))
    mean = weights @ new
    error = np.sqrt(weights**2 @ (new - mean) ** 2)
    assert (abs(environment.oracle(episodes) - mean) < 4 * error).all()


def test_cauchy_oracle_against_scikit_learn():
    def bumps(x):
        near, far = (np.linalg.norm(x - center, axis=1) ** 2 for center in ([-1, -1], [2, 2]))
        return 1 + 6 / (np.pi * (1 + near)) + 3 / (np.pi * (1 + far))

    context, query = episodes = datasets.Cauchy().episodes(1)
    x, new = context.x.numpy(), query.x.numpy()
    gp = GaussianProcessRegressor(0.04 * RBF(0.5**0.5), alpha=0.05**2, optimizer=None)
    expected = bumps(new) + gp.fit(x, context.y.numpy() - bumps(x)).predict(new)
    np.testing.assert_allclose(datasets.Cauchy().oracle(episodes), expected)


@pytest.mark.parametrize("environment", [datasets.Sinusoid(), datasets.Cauchy()])
def test_the_oracle_leaves_nothing_to_predict(environment):
    """A conditional mean's errors are uncorrelated with every function of what it has seen."""
    context, query = episodes = environment.episodes(2000, context_size=4, query_size=1)
    mean = environment.oracle(episodes)
    for known in (1, mean, query.x.numpy()[:, 0], context.batch().y.mean(1).numpy()):
        terms = (query.y.numpy() - mean) * (known - np.mean(known) if np.ndim(known) else 1)
        assert abs(terms.mean()) < 4 * terms.std() / np.sqrt(len(terms))


def test_cauchy_inputs_are_truncated_not_clipped():
    x = datasets.Cauchy().tasks(200).x
    assert -7.5 < x.min() < -6.5
    assert 4.9 < x.max() < 5


def test_shifted_environments():
    """The sine's mean square at x = 0 is E[sin²φ]·E[A²]; a test task's has cos for sin."""
    environment, half_gap = datasets.ShiftedSinusoids(), np.sin(4) / 8
    for tasks, sign in [(environment.tasks(4000, 200), -1), (environment.episodes(4000).query, 1)]:
        x, y, *_ = tasks.batch()
        nearest = x[..., 0].abs().argmin(1, keepdim=True)
        squares = ((y - 5 - x[..., 0]).gather(1, nearest) ** 2).numpy()
        expected = 16 / 3 * (0.5 + sign * half_gap) + 4 / 3 + 0.1**2
        assert squares.mean() == pytest.approx(expected, abs=4 * squares.std() / 4000**0.5)
    noisy = datasets.NoisySinusoids()
    assert noisy.tasks().x.std() == pytest.approx(1, abs=4 / 2000**0.5)
    assert noisy.episodes().query.x.std() == pytest.approx(8 / 12**0.5, abs=0.03)


def test_logistic_weights():
    tasks = datasets.Logistic().tasks(30, 3000)
    regression = LogisticRegression(C=1e6, fit_intercept=False)
    weights = np.concatenate([regression.fit(x.numpy(), y.numpy()).coef_[0] for x, y in tasks])
    assert weights.mean() == pytest.approx(10, abs=4 * 3 / 60**0.5)
    assert weights.std() == pytest.approx(3, abs=4 * 3 / 120**0.5)
