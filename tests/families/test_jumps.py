"""`Jumps` against its own Pyro code, summed over every path, and against SciPy."""

import itertools

import numpy as np
import pyro
import pytest
import torch
from scipy.linalg import expm

import pyro_pacoh as pacoh
from pyro_pacoh.families.jumps import Jumps
from pyro_pacoh.runtime.isolation import isolated
from tests.families.helpers import unfitted

# Unsorted, with ties in time, repeats and jumps.
PAIRS = [([0.3], [1.0]), ([1.0, -0.5, 1.0], [0.0, 0.0, 1.0]), ([0.2, -1.0], [1.0, 1.0])]
TASKS = pacoh.Tasks.from_arrays(PAIRS)
DRAWS = 20_000


def steps(count, size=12, rate=0.15, seed=0):
    """Tasks that jump to a fresh standard normal level at this rate."""
    rng, pairs = np.random.default_rng(seed), []
    for _ in range(count):
        time = np.sort(rng.uniform(-3, size - 3, size))
        jumped = rng.random(size) > np.exp(-rate * np.diff(time, prepend=time[0]))
        pairs.append((time, rng.normal(size=size + 1)[jumped.cumsum()]))
    return pacoh.Tasks.from_arrays(pairs)


def evidence(model, phi, pairs):
    batch = model.data.batch(pacoh.Tasks.from_arrays(pairs))
    return model.closed_form.log_evidence(phi, batch, torch.ones_like(batch.sizes)).numpy()


def test_the_moves_are_the_matrix_exponential():
    posterior, phi = unfitted(Jumps(), steps(5))
    regimes = posterior.model.chain(phi)._replace(late_speed=torch.tensor(1.0).double())
    for gap in (0.01, 2.0, 1e4):
        stay, moved = regimes.moves(*torch.tensor([1.0, 1.0 + gap], dtype=torch.float64))
        for rates, whole in zip(regimes.rates.numpy(), moved + stay.diag_embed(), strict=True):
            expected = expm(gap * (rates - np.diag(rates.sum(-1))))
            assert whole.numpy() == pytest.approx(expected, abs=1e-8)


def test_the_evidence_is_the_sum_over_all_paths_of_the_pyro_code():
    posterior, phi = unfitted(Jumps(centres=2), TASKS)
    model = posterior.model
    for (x, y), found in zip(TASKS, evidence(model, phi, PAIRS), strict=True):

        def task(x=x, y=y):
            model.likelihood(model.prior(phi, x, x[0, :0]), x, y)

        names, terms = ["group", *(f"move{i}" for i in range(len(y)))], []
        for path in itertools.product(range(2), range(4), *[range(5)] * (len(y) - 1)):
            fixed = pyro.condition(task, dict(zip(names, torch.tensor(path), strict=True)))
            terms.append(pyro.poutine.trace(fixed).get_trace().log_prob_sum())
        assert found == pytest.approx(torch.stack(terms).logsumexp(0).item(), abs=1e-9)


@pytest.mark.parametrize(("x", "y"), [([], []), *PAIRS])
def test_a_forecast_is_a_ratio_of_evidences(x, y):
    posterior, phi = unfitted(Jumps(), TASKS)
    times, values = [1.0, 1.0, 1.5, 9.0], [1.0, 0.1, 0.0, 0.6]
    longer = [([*x, time], [*y, value]) for time, value in zip(times, values, strict=True)]
    known = evidence(posterior.model, phi, [(x, y)]) if x else 0
    found = posterior.adapt(x, y).predict(times).log_prob(values)
    assert found == pytest.approx(evidence(posterior.model, phi, longer) - known, abs=1e-9)


def test_so_is_a_prediction_before_or_between_jumps_if_the_noise_is_small():
    posterior, phi = unfitted(Jumps(), steps(200))
    x, y = [2.0, 0.0, 3.0, 4.0], [0.9, -0.4, 0.2, 0.2]
    times, values = [-1.0, -1.0, 1.0, 1.0, 1.0, 2.2], [-0.4, 1.0, -0.4, 0.9, 0.0, 0.2]
    longer = [([*x, time], [*y, value]) for time, value in zip(times, values, strict=True)]
    expected = evidence(posterior.model, phi, longer) - evidence(posterior.model, phi, [(x, y)])
    found = posterior.adapt(x, y).predict(times).log_prob(values)
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("x", "y"), [([], []), ([2.0, 0.0, 3.0, 6.0], [0.9, -0.4, 0.2, 0.2])])
def test_draws_follow_the_predicted_distributions_and_stay_together(x, y):
    posterior, _ = unfitted(Jumps(), steps(30))
    prediction = posterior.adapt(x, y).predict([9.0, -2.0, 1.0, 2.5, 4.0, 9.001])
    drawn = prediction.sample(DRAWS, seed=0)
    for level in (-0.6, -0.2, 0.3, 0.8, 1.2):
        share = prediction.cdf(np.full(6, level))
        assert (drawn <= level).mean(0) == pytest.approx(share, abs=4 * 0.5 / DRAWS**0.5)
    assert np.corrcoef(drawn[:, 0], drawn[:, -1])[0, 1] > 0.98


def test_the_pyro_code_draws_what_the_closed_form_expects():
    posterior, phi = unfitted(Jumps(), TASKS)
    model, x, count = posterior.model, torch.tensor([[0.5], [-1.0], [0.0]]).double(), 600
    with isolated(0):
        drawn = [model.likelihood(model.prior(phi, x, x[0, :0]), x) for _ in range(count)]
    first, last = torch.stack(drawn).numpy().T[[1, 0]]
    assert (first <= 0.5).mean() == pytest.approx(
        posterior.adapt([], []).predict([-1.0]).cdf([0.5])[0], abs=4 * 0.5 / count**0.5
    )
    closed = posterior.adapt([], []).predict(x).sample(DRAWS, seed=0)
    together = ((closed[:, 0] > 0.5) == (closed[:, 1] > 0.5)).mean()
    assert ((first > 0.5) == (last > 0.5)).mean() == pytest.approx(together, abs=2 / count**0.5)


def test_drawn_paths_jump_where_the_values_do():
    posterior, _ = unfitted(Jumps(), steps(200))
    stays = len(posterior.model.data.statistics.centres)
    drawn = posterior.adapt([0.0, 1.0, 2.0], [0.3, 0.3, -1.0]).sample(200, seed=0)
    assert (np.asarray(drawn["move1"]) == stays).mean() > 0.95
    assert (np.asarray(drawn["move2"]) < stays).all()


def test_a_fit_finds_the_chance_of_staying_and_is_saved(tmp_path):
    posterior = pacoh.fit(Jumps(centres=6), steps(100), seed=0, progress=False)
    posterior.save(tmp_path / "prior.pacoh")
    times, level = np.array([7.0, 10.0]), np.full(2, 0.123)
    before, after = (
        each.adapt([3.0, 4.0, 5.0, 6.0], [0.123] * 4).predict(times)
        for each in (posterior, pacoh.load(tmp_path / "prior.pacoh"))
    )
    staying = before.cdf(level + 0.02) - before.cdf(level - 0.02)
    # Some 140 jumps give the rate to 9%, and the chance at 4 units of time to 0.03.
    assert staying == pytest.approx(np.exp(-0.15 * (times - 6)), abs=0.1)
    assert np.array_equal(before.sample(5, seed=1), after.sample(5, seed=1))


@pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_contexts_and_far_values_are_predicted(dtype):
    posterior = pacoh.fit(Jumps(), steps(5), steps=2, dtype=dtype, seed=0, progress=False)
    y = np.repeat([0.0, 1.0, -1.0, 300.0], 100)
    prediction = posterior.adapt(np.arange(400.0), y).predict([150.5, 399.001, 1e6])
    assert prediction.quantile(0.5)[:2] == pytest.approx([1, 300], abs=0.1)
    assert abs(prediction.mean[2]) < 3


@pytest.mark.parametrize(
    ("model", "tasks", "options", "message"),
    [
        (Jumps(position=1), TASKS, {}, "position is 1"),
        (Jumps(), TASKS, {"beta": 0.5}, "beta="),
        (Jumps(), pacoh.Tasks.from_arrays([([0, 1], [[0, 1], [2, 3]])]), {}, "one real target"),
    ],
)
def test_what_it_cannot_take_is_refused(model, tasks, options, message):
    with pytest.raises(pacoh.PacohError, match=message):
        pacoh.fit(model, tasks, steps=1, progress=False, **options)
