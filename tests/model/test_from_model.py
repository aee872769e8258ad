"""An ordinary hierarchical model as a meta-learner, against Pyro's own density and quadrature."""

import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import special, stats

import pyro_pacoh as pacoh
from benchmarks.classic_models import CLASSICS, eight_schools, schools_data
from tests.model.support import log_evidence, series, started

from_model = pacoh.MetaModel.from_model
TASKS = series([0.3, 2.4, 1.9], [-0.5, 0.1], [2.2, 0.4, 3.1, 1.8])


@pytest.mark.parametrize("name", CLASSICS)
def test_the_three_parts_have_the_density_of_the_whole(name):
    classic = CLASSICS[name]._replace(non_centred=())
    tasks = classic.tasks()[[0, 3, 7]]
    model = classic.meta_model().bind(tasks)
    capabilities = model.data.capabilities
    assert capabilities.can_vectorize
    assert capabilities.can_vectorize_tasks
    assert not capabilities.cannot_predict
    pyro.set_rng_seed(0)
    shared = {
        f"tau_{n}": torch.tensor(0.1) for n in ("alpha", "beta", "y")
    }  # vague draws underflow
    whole = pyro.poutine.trace(pyro.condition(classic.joint(tasks), shared)).get_trace()
    values = {n: s["value"] for n, s in whole.nodes.items() if n in capabilities.shared_sites}
    for site in capabilities.task_axes:
        values |= {f"task{i}/{site}": v[None] for i, v in enumerate(whole.nodes[site]["value"])}
    parts = pyro.poutine.trace(pyro.condition(model.generative(tasks, observed=True), values))
    assert parts.get_trace().log_prob_sum().item() == pytest.approx(
        whole.log_prob_sum().item(), rel=1e-4
    )


@pytest.mark.parametrize("non_centred", [False, True])
def test_eight_schools_against_algebra(non_centred, tmp_path):
    config = {"theta": LocScaleReparam(0.0)}
    model = from_model(
        pyro.poutine.reparam(eight_schools, config) if non_centred else eight_schools, "schools"
    )
    tasks = schools_data()
    posterior, phi = started(model, tasks)
    assert list(phi) == ["mu", "tau"]
    spread = np.hypot(phi["tau"], tasks.x[:, 0].numpy())
    truth = stats.norm(phi["mu"], spread).logpdf(tasks.y)
    np.testing.assert_allclose(log_evidence(posterior, tasks), truth, atol=1e-3)
    posterior.save(tmp_path / "schools.pacoh")
    loaded = pacoh.load(tmp_path / "schools.pacoh", model=model)
    adapted, kept = loaded.adapt([10.0], [20.0]), phi["tau"] ** 2 / (phi["tau"] ** 2 + 100)
    np.testing.assert_allclose(
        adapted.predict([5.0, 9.0]).mean, phi["mu"] + kept * (20 - phi["mu"]), atol=0.01
    )
    assert adapted.sample(7)["theta"].shape == (7,)
    np.testing.assert_allclose(loaded.adapt().predict(tasks.x).stddev, spread, rtol=0.03)


@pytest.mark.slow
def test_the_default_fit_of_eight_schools_against_quadrature():
    tasks = schools_data()
    mu, tau = np.meshgrid(np.linspace(-15, 25, 201), np.linspace(0.01, 60, 1200))
    weights = stats.norm(0, 5).pdf(mu) * stats.halfcauchy(0, 5).pdf(tau)
    for x, y in tasks:
        weights *= stats.norm(mu, np.hypot(tau, x.item())).pdf(y.item())
    draws = pacoh.fit(from_model(eight_schools, "schools"), tasks, seed=0, progress=False).sample()
    for name, grid in (("mu", mu), ("tau", tau)):
        mean = np.average(grid, weights=weights)
        sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
        assert draws[name].mean() == pytest.approx(mean, abs=0.2 * sd)


def test_a_bound_model_can_be_sent_to_a_worker():
    model = from_model(eight_schools, "schools").bind(schools_data())
    assert pickle.loads(pickle.dumps(model)).data.capabilities == model.data.capabilities


def groups(mean=lambda theta, task, x: theta[task], before=lambda x, y: 0.0, size=None, rows=None):
    def model(x, task, n_tasks, y=None):
        mu = pyro.sample("mu", dist.Normal(before(x, y), 1.0))
        with pyro.plate("groups", size or n_tasks):
            theta = pyro.sample("theta", dist.Normal(mu, 0.7))
        expected = mean(theta, task, x)
        with pyro.plate("rows", len(x), subsample_size=rows and min(rows, len(x))) as chosen:
            return pyro.sample(
                "y", dist.Normal(expected[chosen], 0.5), obs=y if y is None else y[chosen]
            )

    return model


def gaussian_evidence(mean, extra=0.0):
    return [
        stats.multivariate_normal(
            mean(x[:, 0].numpy()), 0.49 + (0.25 + extra) * np.eye(len(y))
        ).logpdf(y)
        for x, y in TASKS
    ]


def test_a_latent_for_each_row_a_parameter_and_a_shared_site_sized_by_the_data():
    def mean(theta, task, x):
        with pyro.plate("times", int(x.max()) + 1):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        with pyro.plate("errors", len(x)):
            error = pyro.sample("error", dist.Normal(0.0, 0.3))
        return theta[task] + effect[x[:, 0].long()] + error + pyro.param("shift", torch.ones(()))

    with pytest.warns(pacoh.PacohWarning, match="tasks run in a loop"):
        posterior = pacoh.fit(
            from_model(groups(mean), "groups"), TASKS, "map", steps=1, progress=False
        )
    phi = {name: value[0].numpy() for name, value in posterior.phis.items()}
    assert phi["effect"].shape == (4,)
    truth = gaussian_evidence(
        lambda x: phi["mu"] + phi["shift"] + phi["effect"][x.astype(int)], 0.09
    )
    np.testing.assert_allclose(log_evidence(posterior, TASKS), truth, atol=1e-3)


def test_a_sequential_plate():
    def model(x, task, n_tasks, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        theta = [
            pyro.sample(f"theta_{j}", dist.Normal(mu, 0.7)) for j in pyro.plate("groups", n_tasks)
        ]
        return pyro.sample("y", dist.Normal(torch.stack(theta)[task], 0.5).to_event(1), obs=y)

    posterior, phi = started(from_model(model, "groups"), TASKS)
    np.testing.assert_allclose(
        log_evidence(posterior, TASKS), gaussian_evidence(lambda x: phi["mu"] + 0 * x), atol=1e-3
    )


def test_a_prior_that_reads_its_task_from_the_rows():
    def model(x, task, n_tasks, y=None):
        slope = pyro.sample("slope", dist.Normal(1.0, 0.1))
        own = torch.zeros(n_tasks).index_put((task,), x[:, 0])
        with pyro.plate("groups", n_tasks):
            theta = pyro.sample("theta", dist.Normal(slope * own, 0.1))
        return pyro.sample("y", dist.Normal(theta[task], 0.5).to_event(1), obs=y)

    tasks = pacoh.Tasks.from_arrays([([c, c], [c, c + 0.2]) for c in (2.0, 3.0, 4.0)])
    posterior, phi = started(from_model(model, "groups"), tasks)
    found = posterior.adapt().predict([5.0]).mean[0]
    assert found == pytest.approx(5 * phi["slope"], abs=4 * 0.1 / np.sqrt(1024))


MISTAKES = {
    "another plate": (groups(), "schools", r"no plate 'schools'.*\['groups', 'rows'\]"),
    "a fixed size": (groups(size=3), "groups", "must be n_tasks"),
    "subsampled": (groups(rows=2), "groups", "subsample_size"),
    "summing to zero": (
        groups(lambda t, task, x: (t - t.mean())[task]),
        "groups",
        "not the product",
    ),
    "a statistic of the table": (
        groups(lambda t, task, x: t[task] + x[:, 0] - x.mean()),
        "groups",
        r"x\.mean",
    ),
    "a hyper-prior from the data": (
        groups(before=lambda x, y: y.mean()),
        "groups",
        r"'mu' is shared.*depends on the data",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_model_that_cannot_be_divided_says_why(name):
    model, plate, message = MISTAKES[name]
    with pytest.raises(pacoh.ModelError, match=message):
        from_model(model, plate).bind(TASKS)


def test_the_arguments_are_checked():
    with pytest.raises(pacoh.ModelError, match=r"\(x, task, n_tasks, y=None\)"):
        from_model(lambda x, y: None, "groups")
    described = pacoh.Tasks.from_arrays([([0], [1]), ([0], [2])], covariates=[[1.0], [2.0]])
    with pytest.raises(pacoh.ModelError, match="argument covariates"):
        from_model(groups(), "groups").bind(described)


def test_the_model_may_be_a_pyro_module():
    class Hierarchy(PyroModule):
        def __init__(self):
            super().__init__()
            self.mu = PyroSample(dist.Normal(0.0, 1.0))
            self.noise = PyroParam(torch.tensor(0.6), constraint=dist.constraints.positive)
            self.trend = torch.nn.Linear(1, 1, bias=False)

        def forward(self, x, task, n_tasks, y=None):
            mu = self.mu
            with pyro.plate("groups", n_tasks):
                theta = pyro.sample("theta", dist.Normal(mu, 0.7))
            with pyro.plate("rows", len(x)):
                return pyro.sample(
                    "y", dist.Normal(theta[task] + self.trend(x)[:, 0], self.noise), obs=y
                )

    posterior, phi = started(from_model(Hierarchy(), "groups"), TASKS)
    slope = phi["trend$$$weight"].item()
    truth = gaussian_evidence(lambda x: phi["mu"] + slope * x, phi["noise"] ** 2 - 0.25)
    np.testing.assert_allclose(log_evidence(posterior, TASKS), truth, atol=1e-3)


def test_a_row_that_depends_on_earlier_inputs_is_predicted_after_its_context():
    def mean(theta, task, x):
        return theta[task] + (task[:, None] == task).tril().float() @ x[:, 0]

    posterior, phi = started(from_model(groups(mean), "groups"), TASKS)
    level = phi["mu"] + 0.49 / (0.49 + 0.25) * (4.0 - 1.0 - phi["mu"])
    found = posterior.adapt([1.0], [4.0]).predict([2.0, 3.0]).mean
    np.testing.assert_allclose(found, level + np.array([3.0, 6.0]), atol=1e-3)


def test_a_deterministic_site_that_needs_y_is_no_part_of_a_hypothesis():
    def model(x, task, n_tasks, y=None):
        def mean(theta, task, x):
            pyro.deterministic("twice", 2 * theta)
            if y is not None:
                pyro.deterministic("worst", (y - theta[task]).abs().max())
            return theta[task]

        return groups(mean)(x, task, n_tasks, y)

    drawn = started(from_model(model, "groups"), TASKS)[0].adapt([0], [1.0]).sample(3)
    assert list(drawn) == ["theta", "twice"]
    np.testing.assert_allclose(drawn["twice"], 2 * drawn["theta"])


def test_centring_by_the_mean_of_a_balanced_table_is_fitted_but_not_predicted():
    model = from_model(groups(lambda t, task, x: t[task] + x[:, 0] - x.mean()), "groups")
    posterior, _ = started(model, series([0.3, 2.4, 1.9, 3.0], [-0.5, 0.1, 1.2, 2.0]))
    with pytest.raises(pacoh.ModelError, match=r"cannot predict.*x\.mean\(\)"):
        posterior.adapt([0], [0.1]).predict([3])


def test_flat_priors_and_a_factor_on_a_shared_site_after_the_plate():
    def model(x, task, n_tasks, y=None):
        mean = pyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
        with pyro.plate("groups", n_tasks):
            level = pyro.sample("level", dist.Normal(mean, 0.7))
        noise = pyro.sample("noise", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.factor("prior of the noise", -3 * noise.log())
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(level[task], noise), obs=y)

    tasks, at = series([0.3, 2.4], [0.1, 0.5, 1.0]), {"mean": 0.4, "noise": 2.0}
    bound = from_model(model, plate="groups").bind(tasks)
    given = pyro.condition(bound.meta(tasks), {name: torch.tensor(v) for name, v in at.items()})
    truth = sum(
        stats.multivariate_normal(np.full(len(y), 0.4), 0.7**2 + 4 * np.eye(len(y))).logpdf(y)
        for _, y in tasks
    )
    found = pyro.poutine.trace(given).get_trace().log_prob_sum()
    assert found.item() == pytest.approx(truth - 3 * np.log(2), abs=1e-3)


def test_arviz_takes_a_model_that_loops_over_tasks_and_has_no_mean():
    def model(x, task, n_tasks, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", n_tasks):
            level = pyro.sample("level", dist.Normal(mean, 3.0))
        logits = dist.Normal(level[task] + 0 * int(x.max()), 0.01)
        with pyro.plate("rows", len(x)):
            fn = dist.TransformedDistribution(logits, dist.transforms.SigmoidTransform())
            pyro.sample("y", fn, obs=y)

    tasks = series(special.expit([-1.0, -1.01]), special.expit([2.0, 2.01]))
    with pytest.warns(pacoh.PacohWarning, match="tasks run in a loop"):
        posterior = pacoh.fit(
            from_model(model, plate="groups"), tasks, "map", stop_after=1, progress=False
        )
    levels = posterior.to_arviz(draws=2)["posterior"]["level"]
    np.testing.assert_allclose(levels[0, 0], [-1.005, 2.005], atol=4 * 0.01)
