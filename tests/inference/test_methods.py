"""The methods on ordinary Pyro models whose posteriors are known."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, autoguide
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh.inference.target import Target
from pyro_pacoh.runtime.isolation import isolated

infer = partial(pacoh.infer, seed=0, progress=False)
COUNTS = torch.tensor([3.0, 5.0, 4.0, 8.0])
FLIPS = torch.tensor([1.0] * 14 + [0.0] * 6)


def constrained():
    """Posteriors Gamma(22, 5), Beta(16, 8) and two N(1, ½)."""
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    with pyro.plate("pair", 2):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("reading", dist.Normal(level, 1.0), obs=torch.full((2,), 2.0))
    pyro.sample("counts", dist.Poisson(rate).expand([4]).to_event(1), obs=COUNTS)
    pyro.sample("flips", dist.Bernoulli(share).expand([20]).to_event(1), obs=FLIPS)


TRUTH = {"rate": stats.gamma(22, scale=1 / 5), "share": stats.beta(16, 8)}
CORRELATED = torch.tensor([[1.0, 0.9], [0.9, 1.0]])


def correlated():
    pyro.sample("x", dist.MultivariateNormal(torch.tensor([3.0, -1.0]), CORRELATED))


def test_map_is_the_mode_with_the_jacobian():
    mode = infer(constrained, "map", steps=300).sample()
    assert mode["rate"].item() == pytest.approx(22 / 5, rel=1e-3)  # 21/5 without it
    assert mode["share"].item() == pytest.approx(16 / 24, rel=1e-3)  # 15/22 without it


@pytest.mark.parametrize(
    "method", ["vi", pacoh.SVGD(30), pacoh.SVGD(30, "imq"), pacoh.SVGD(100, "imq", False)], ids=repr
)
def test_constrained_posteriors(method):
    draws = infer(constrained, method, steps=300).sample(4000, seed=0)
    for name, truth in TRUTH.items():
        assert draws[name].mean() == pytest.approx(truth.mean(), abs=0.15 * truth.std())
        assert draws[name].std() == pytest.approx(truth.std(), rel=0.15)


def test_a_support_may_depend_on_an_earlier_site():
    def nested():
        top = pyro.sample("top", dist.Gamma(50.0, 10.0))
        pyro.sample("inner", dist.Uniform(0.0, top))
        pyro.sample("shares", dist.Dirichlet(torch.tensor([2.0, 3.0, 5.0])))

    mode = infer(nested, "map", steps=300).sample()
    assert mode["top"].item() == pytest.approx(5.0, rel=1e-3)
    assert mode["inner"].item() == pytest.approx(2.5, rel=1e-3)
    np.testing.assert_allclose(mode["shares"][0], [0.2, 0.3, 0.5], atol=1e-3)


def test_the_units_of_a_site_do_not_matter():
    def wide():
        level = pyro.sample("level", dist.Normal(0.0, 1000.0))
        pyro.sample("y", dist.Normal(level, 2.0), obs=torch.tensor(750.0))

    level = infer(wide, "vi", steps=600).sample(4000, seed=0)["level"]
    assert level.mean() == pytest.approx(750.0, abs=0.3)
    assert level.std() == pytest.approx(2.0, rel=0.15)


def loop_direction(particles, scores, kernel, per_coordinate):
    """The SVGD update by a double loop, with the kernel's gradient from autograd."""
    count, size = particles.shape
    result = torch.zeros_like(particles)
    for block in [[d] for d in range(size)] if per_coordinate else [list(range(size))]:
        part = particles[:, block]
        squares = [(part[i] - part[j]).square().sum() for i in range(count) for j in range(i)]
        bandwidth = np.median(squares) / math.log(count + 1)
        for k in range(count):
            for j in range(count):
                other = part[j].clone().requires_grad_()
                ratio = (other - part[k]).square().sum() / bandwidth
                weight = (-ratio).exp() if kernel == "rbf" else (1 + ratio) ** -0.5
                (push,) = torch.autograd.grad(weight, other)
                result[k, block] += (weight.detach() * scores[j, block] + push) / count
    return result


@pytest.mark.parametrize("kernel", ["rbf", "imq"])
@pytest.mark.parametrize("per_coordinate", [True, False])
def test_one_svgd_step_equals_a_double_loop(kernel, per_coordinate):
    with isolated(0):
        particles = torch.randn(6, 4)
        target = Target.of(constrained, (torch.zeros(1, 4), torch.ones(1, 4)))
        _, direction = pacoh.SVGD(6, kernel, per_coordinate).ascent(target)(particles)
    rate, share = particles[:, 0].exp(), particles[:, 1].sigmoid()
    scores = torch.column_stack([22 - 5 * rate, 16 - 24 * share, 2 - 2 * particles[:, 2:]])
    expected = loop_direction(particles, scores, kernel, per_coordinate)
    torch.testing.assert_close(direction, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("per_coordinate", [True, False])
def test_equal_particles_follow_the_score(per_coordinate):
    score = torch.tensor([1.0, -2.0]).expand(5, 2)
    direction = pacoh.SVGD(5, per_coordinate=per_coordinate).direction(torch.ones(5, 2), score)
    torch.testing.assert_close(direction, score)


def test_one_particle_is_map():
    one, mode = (infer(constrained, each, steps=20).sample() for each in (pacoh.SVGD(1), "map"))
    torch.testing.assert_close(one, mode, rtol=0, atol=0)


@pytest.mark.parametrize(
    "guide",
    [
        autoguide.AutoMultivariateNormal,
        partial(autoguide.AutoLowRankMultivariateNormal, rank=1),
        partial(
            autoguide.AutoNormalizingFlow, init_transform_fn=dist.transforms.affine_autoregressive
        ),
    ],
    ids=["full-rank", "low-rank", "flow"],
)
def test_autoguides_capture_a_correlation(guide):
    fitted = infer(correlated, pacoh.AutoVI(guide, samples=32), steps=400, learning_rate=0.03)
    draws = fitted.sample(4000, seed=0)["x"]
    np.testing.assert_allclose(draws.mean(0), [3.0, -1.0], atol=0.1)
    np.testing.assert_allclose(draws.T.cov(), CORRELATED, atol=0.15)
    assert not pyro.get_param_store().keys()


def test_mean_field_vi_finds_the_conditional_variance():
    draws = infer(correlated, "vi", steps=400).sample(4000, seed=0)["x"]
    np.testing.assert_allclose(draws.var(0), 1 - 0.9**2, rtol=0.15)


def test_nuts_draws_from_the_posterior():
    draws = infer(correlated, "nuts", steps=500).sample()["x"]
    assert len(draws) == 250
    error = 4 / math.sqrt(100)  # four standard errors at 100 effective draws
    np.testing.assert_allclose(draws.mean(0), [3.0, -1.0], atol=error)
    np.testing.assert_allclose(draws.T.cov(), CORRELATED, atol=math.sqrt(2) * error)


def test_the_guide_gives_pyro_the_evidence_lower_bound():
    fitted = infer(constrained, "vi", steps=300)
    with isolated(0), pyro.validation_enabled():
        losses = [Trace_ELBO().loss(constrained, fitted.guide) for _ in range(100)]
    log_evidence = (
        math.lgamma(22) - 22 * math.log(5) - sum(math.lgamma(c + 1) for c in COUNTS)
        + math.lgamma(16) + math.lgamma(8) - math.lgamma(24) + math.log(6)
        + 2 * stats.norm(0, math.sqrt(2)).logpdf(2)
    )  # fmt: skip
    assert -np.mean(losses) == pytest.approx(log_evidence, abs=4 * stats.sem(losses) + 0.03)


def test_code_that_vmap_cannot_take_runs_in_a_loop():
    def branching():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x if x > -100 else -x, 1.0), obs=torch.tensor(2.0))

    with pytest.warns(pacoh.PacohWarning, match="loop") as caught:
        draws = infer(branching, pacoh.SVGD(4), steps=150).sample()["x"]
    assert len(caught) == 1
    assert draws.mean() == pytest.approx(1.0, abs=0.02)


def test_refusals():
    def noisy():
        pyro.factor("noise", pyro.sample("x", dist.Normal(0.0, 1.0)) + torch.randn(()))

    with pytest.raises(pacoh.ModelError, match="noisy"):
        infer(noisy, "nuts")
    with pytest.raises(pacoh.ModelError, match=r"'coin'.*discrete"):
        infer(lambda: pyro.sample("coin", dist.Bernoulli(0.5)))
    with pytest.raises(pacoh.ModelError, match="no latent"):
        infer(lambda: None)
    with pytest.raises(pacoh.InputError, match="'map', 'vi', 'svgd', 'nuts'"):
        infer(correlated, "adam")
    with pytest.raises(pacoh.InputError, match="single point"):
        infer(correlated, pacoh.AutoVI(autoguide.AutoDelta))
    with pytest.raises(pacoh.InputError, match="particles"):
        pacoh.SVGD(0)
