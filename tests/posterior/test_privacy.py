"""A saved prior, a checkpoint and a report give away no row and no task; a fit is never lost."""

import json
import warnings
import zipfile

import matplotlib.text
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib.figure import Figure

import pyro_pacoh as pacoh
from pyro_pacoh.cli import main
from pyro_pacoh.inference import method
from pyro_pacoh.posterior import storage
from tests.posterior.saved_priors import FOLDER

QUICK = {"steps": 3, "seed": 0, "progress": False}
ROLES = {"task": "id", "x": "week", "y": "level"}


def patients(count, name="Jane", seed=0):
    rng, owner = np.random.default_rng(seed), np.arange(count).repeat(5)
    week = np.tile(np.arange(5), count)
    return pd.DataFrame(
        {
            "id": [f"{name}{seed}-{i}" for i in owner],
            "visit": [f"{name}{seed}-{i}/{w // 3}" for i, w in zip(owner, week, strict=True)],
            "week": week,
            "level": rng.normal(size=count)[owner] + rng.normal(0, 0.3, len(owner)),
        }
    )


def tasks_of(count, seed=0, **roles):
    return pacoh.Tasks.from_frame(patients(count, seed=seed), **ROLES, **roles)


def contents(path):
    """The shape of each array, and the manifest's text."""
    with zipfile.ZipFile(path) as file:
        names = [name for name in file.namelist() if name.endswith(".npy")]
        return {n: np.load(file.open(n)).shape for n in names}, file.read("manifest.json").decode()


def linear(count, **options):
    return pacoh.fit(pacoh.Linear(), tasks_of(count), "map", **QUICK | options)


def mlap(count):
    return pacoh.fit(
        pacoh.baselines.MLAP(pacoh.BNN(pacoh.MLP((2,))), steps=2), tasks_of(count), **QUICK
    )


POSTERIORS = {
    "validated": lambda n: linear(n, validation=tasks_of(n, 1), scaling=tasks_of(n, 2)),
    "refitted": lambda n: linear(n).refit(tasks_of(n, 1), **QUICK),
    "calibrated": lambda n: linear(n).calibrate(patients(n, seed=1), context_size=2, by="week"),
    "with references": lambda n: linear(n).with_reference(tasks_of(n, 1)),
    "levels in tasks": lambda n: pacoh.fit(
        pacoh.Linear(), tasks_of(n, pooled="visit"), "map", **QUICK
    ),
    "estimated": lambda n: linear(n, objective=pacoh.PACOH(pacoh.ImportanceSampling())),
    "a guide for each task": mlap,
}


@pytest.mark.parametrize("kind", POSTERIORS)
def test_a_file_does_not_grow_with_the_tasks_and_has_no_label(kind, tmp_path):
    found, new = [], patients(2, seed=9)
    for count in (12, 40):
        (posterior := POSTERIORS[kind](count)).save(tmp_path / "prior")
        found.append(contents(tmp_path / "prior"))
    (small, _), (large, text) = found
    assert "Jane" not in text
    assert {n: s for n, s in small.items() if "effects/" not in n} == {
        n: s for n, s in large.items() if "effects/" not in n
    }
    asked, known = new[new["week"] >= 2], new[new["week"] < 2]
    loaded = pacoh.load(tmp_path / "prior")
    pd.testing.assert_frame_equal(loaded.predict(asked, known), posterior.predict(asked, known))
    assert loaded.with_tasks(posterior.tasks).tasks is not None


def households(count):
    """One couple, a ward for each third patient, and a sample for each row."""
    frame = patients(count).assign(ward=lambda f: f.index // 5 % 3, eye=lambda f: f.week % 2)
    house = frame["id"].where(frame.index >= 10, "the couple's")
    return frame.assign(house=house, sample="Jane's " + frame.index.astype(str))


@pytest.mark.parametrize(
    ("model", "method", "roles"),
    [
        (pacoh.Linear(), "map", {"pooled": ["ward", "house"]}),
        (pacoh.Linear(), "laplace", {"pooled": ["house", "sample"]}),
        (pacoh.GP(network=pacoh.kernels.Network((2,))), "vi", {"pooled": "house"}),
        (pacoh.Linear(), "svgd", {"task": ["id", "eye"], "pooled": ["id", "ward"]}),
    ],
)
def test_only_levels_that_tasks_share_are_saved(model, method, roles, tmp_path):
    found = []
    for count in (6, 12):
        tasks = pacoh.Tasks.from_frame(households(count), **ROLES | roles)
        posterior = pacoh.fit(model, tasks, method, **QUICK)
        storage.save(posterior, tmp_path / "prior")  # without the effects, which take long
        found.append(contents(tmp_path / "prior"))
    (small, _), (large, text) = found
    storage.save(posterior.without_tasks(), tmp_path / "again")  # as one from an older file
    assert "Jane" not in text + contents(tmp_path / "again")[1]
    assert {n: s for n, s in small.items() if "history" not in n}.items() <= large.items()
    new = households(2).assign(id="new", sample="new")[:5]
    asked, known = new[new["week"] >= 2], new[new["week"] < 2]
    loaded = pacoh.load(tmp_path / "prior")
    pd.testing.assert_frame_equal(loaded.predict(asked, known), posterior.predict(asked, known))
    assert loaded.with_tasks(tasks).summary().index[0] == posterior.summary().index[0]


def test_a_checkpoint_without_some_levels_resumes(tmp_path):
    tasks = pacoh.Tasks.from_frame(households(9), **ROLES, pooled=["ward", "house"])
    options = QUICK | {"steps": 150}
    pacoh.fit(pacoh.Linear(), tasks, "map", stop_after=20, checkpoint=tmp_path / "prior", **options)
    with pytest.warns(pacoh.ReliabilityWarning, match="never finished"):
        loaded = pacoh.load(tmp_path / "prior")
    regrouped = households(9).assign(house=lambda f: f["house"].where(f.index < 40, "Jane0-7"))
    with pytest.raises(pacoh.InputError, match="use refit"):
        loaded.resume(pacoh.Tasks.from_frame(regrouped, **ROLES, pooled=["ward", "house"]))
    resumed = loaded.resume(tasks, progress=False)
    whole = pacoh.fit(pacoh.Linear(), tasks, "map", **options)
    noise = [each.phis["likelihood.noise"].item() for each in (resumed, whole)]
    assert noise[0] == pytest.approx(noise[1], rel=0.1)


def own_model():
    """It looks the levels up by their numbers, of which it knows 16."""

    def hyper_prior():
        return pyro.sample("effects", dist.Normal(torch.zeros(2, 16), 1.0).to_event())

    def prior(effects):
        return effects, pyro.sample("own", dist.Normal(0.0, 1.0))

    def likelihood(hypothesis, x, y=None, *, levels):
        effects, own = hypothesis
        shift = (effects * (levels[..., None] == torch.arange(16))).sum((-1, -2))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", dist.Normal(own + shift, 0.3), obs=y)

    return pacoh.MetaModel(hyper_prior, prior, likelihood)


class Doubled(pacoh.Linear):
    def prior(self, *given, **extras):
        hypothesis = super().prior(*given, **extras)
        return hypothesis._replace(f=2 * hypothesis.f)


@pytest.mark.parametrize("model", [own_model(), Doubled()], ids=["MetaModel", "subclass"])
def test_a_users_model_saves_no_label_of_one_task(model, tmp_path):
    tasks = pacoh.Tasks.from_frame(households(6), **ROLES, pooled=["ward", "house"])
    posterior = pacoh.fit(model, tasks, "map", **QUICK)
    storage.save(posterior.without_tasks(), tmp_path / "prior")
    text, loaded = contents(tmp_path / "prior")[1], pacoh.load(tmp_path / "prior", model=model)
    assert "Jane" not in text
    assert "the couple's" in text
    new = households(2).assign(id="new")[:5]
    asked, known = new[new["week"] >= 2], new[new["week"] < 2]
    pd.testing.assert_frame_equal(loaded.predict(asked, known), posterior.predict(asked, known))
    storage.save(loaded.with_tasks(tasks), tmp_path / "again")
    assert contents(tmp_path / "again")[1] == text


def test_a_users_model_resumes_with_the_labels_of_its_tasks(tmp_path):
    tasks = pacoh.Tasks.from_frame(households(6), **ROLES, pooled=["ward", "house"])
    pacoh.fit(own_model(), tasks, "map", stop_after=1, checkpoint=tmp_path / "prior", **QUICK)
    with pytest.warns(pacoh.ReliabilityWarning, match="never finished"):
        loaded = pacoh.load(tmp_path / "prior", model=own_model())
    whole = pacoh.fit(own_model(), tasks, "map", **QUICK)
    np.testing.assert_allclose(loaded.resume(tasks, progress=False).priors, whole.priors, atol=1e-6)


def test_no_score_of_a_held_out_task_is_saved(tmp_path):
    fresh = pacoh.Tasks.from_frame(patients(30, seed=1).groupby("id").head(1), **ROLES)
    posterior = linear(9).with_reference(fresh).calibrate(fresh, context_size=0)
    posterior.save(tmp_path / "prior")
    loaded, plain = pacoh.load(tmp_path / "prior"), linear(9)
    evidence = np.sort(plain.log_evidence(fresh, 0))
    gaps = evidence[:, None] - np.unique(loaded.reference.quantiles[0])
    assert (abs(gaps) > 1e-9).all()
    assert (np.where(gaps > 0, gaps, np.inf).min(1) < 0.021).all()  # a little below
    scores = np.unique(loaded.calibration.tables[0][0])
    assert len(scores) > 20
    assert (np.frexp(scores)[0] * 128 % 1 == 0).all()


def test_only_a_finished_checkpoint_replaces_a_finished_prior(tmp_path):
    linear(6).save(path := tmp_path / "prior.pacoh")
    finished, partial = path.read_bytes(), tmp_path / "prior.partial.pacoh"
    with pytest.warns(pacoh.PacohWarning, match="prior.partial.pacoh"):
        begun = linear(7, checkpoint=path, stop_after=1)
    assert path.read_bytes() == finished
    with pytest.warns(pacoh.ReliabilityWarning, match="never finished"):
        assert pacoh.load(partial).steps == 1
    begun.resume(checkpoint=path, progress=False)
    assert pacoh.load(path).training.count == 7
    assert not partial.exists()


def test_neither_a_checkpoint_nor_a_mixture_depends_on_the_labels(tmp_path):
    def saved(name):
        tasks = pacoh.Tasks.from_frame(patients(8, name), **ROLES)
        pacoh.fit(pacoh.Linear(), tasks, checkpoint=tmp_path / "one", stop_after=2, **QUICK)
        pacoh.fit(pacoh.Auto(members=["mixed"]), tasks, **QUICK).save(tmp_path / "mixture")
        files = [zipfile.ZipFile(tmp_path / each) for each in ("one", "mixture")]
        return [{name: file.read(name) for name in file.namelist()} for file in files]

    assert saved("Jane") == saved("Joan")


@pytest.mark.parametrize("file", ["v1-linear", "v1-mlap", "v2-calibrated", "v2-auto"])
def test_saving_an_old_file_again_drops_its_hashes(file, tmp_path):
    old = pacoh.load(FOLDER / f"{file}.pacoh")
    old.save(tmp_path / "prior")
    shapes, text = contents(tmp_path / "prior")
    assert any("seen/" in name for name in contents(FOLDER / f"{file}.pacoh")[0])
    assert not any("seen" in name for name in shapes)
    assert json.loads(text)["training"]["count"] == old.training.count
    assert repr(pacoh.load(tmp_path / "prior")) == repr(old)


@pytest.mark.slow
def test_a_report_names_tasks_only_if_asked(tmp_path, monkeypatch):
    drawn = []

    def savefig(figure, *args, **options):
        figure.draw_without_rendering()
        drawn.extend(each.get_text() for each in figure.findobj(matplotlib.text.Text))

    monkeypatch.setattr(Figure, "savefig", savefig)
    frame = patients(9).assign(eye=lambda f: f.week % 2)
    tasks = pacoh.Tasks.from_frame(frame, **ROLES | {"task": ["id", "eye"]}, covariates="id")
    posterior, path = pacoh.fit(pacoh.Linear(varying=()), tasks, **QUICK), tmp_path / "report.html"
    for names in (False, True):
        with pytest.warns(pacoh.PacohWarning, match="has seen"):  # so there is no certificate
            pacoh.report(posterior, path, held_out=tasks[:4], names=names, progress=False)
        assert ("Jane" in path.read_text()) == ("Jane" in " ".join(drawn)) == names


def test_scores_on_training_tasks_say_so(tmp_path):
    (posterior := linear(9)).save(tmp_path / "prior")
    mixed = posterior.tasks[:2] + tasks_of(3, seed=1)
    for fitted, tasks, seen in (
        (posterior, mixed, 2),
        (posterior, mixed.split_points(2), 2),
        (pacoh.load(tmp_path / "prior"), patients(9)[::-1], 9),
    ):
        with pytest.warns(pacoh.PacohWarning, match=f"has seen {seen} of these"):
            assert "not held out" in repr(fitted.evaluate(tasks))
    early, late = tasks_of(9).split_points(3, by="week")
    with warnings.catch_warnings(action="error", category=pacoh.PacohWarning):
        assert not posterior.evaluate(tasks_of(5, seed=1)).seen
    assert not pacoh.fit(pacoh.Linear(), early, **QUICK).evaluate(pacoh.Episodes(early, late)).seen


@pytest.mark.parametrize("model", [pacoh.Linear(), pacoh.Auto(members=["mixed"])])
def test_a_finished_fit_is_not_resumed_on_other_tasks(model):
    posterior = pacoh.fit(model, tasks_of(6), **QUICK)
    assert posterior.resume(tasks_of(6)).priors is posterior.priors
    with pytest.raises(pacoh.InputError, match="use refit"):
        posterior.resume(tasks_of(7))


@pytest.mark.parametrize("checkpoint", [[], ["--checkpoint"]])
def test_ctrl_c_leaves_a_finished_prior_as_it_was(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients(6).to_csv("table.csv", index=False)
    command = ["fit", "table.csv", "--task=id", "--x=week", "--y=level", "--quiet", *checkpoint]
    settings = ["--model=linear", "--method=map", "--steps=40", "--seed=0"]
    assert main([*command, *settings]) == 0
    finished, whole = (tmp_path / "prior.pacoh").read_bytes(), pacoh.load("prior.pacoh")
    ascent, steps = method.finite_ascent, iter(range(100))

    def interrupted(*args, **options):
        if next(steps) == 20:
            raise KeyboardInterrupt
        return ascent(*args, **options)

    monkeypatch.setattr(method, "finite_ascent", interrupted)
    assert main([*command, *settings]) == 130
    assert (tmp_path / "prior.pacoh").read_bytes() == finished
    with pytest.warns(pacoh.ReliabilityWarning, match="never finished"):
        assert 0 < pacoh.load("prior.partial.pacoh").steps < 40
    assert main([*command[:6], *settings]) == 0  # it is not this fit's to delete
    assert main([*command, "--resume"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["prior.pacoh", "table.csv"]
    np.testing.assert_allclose(pacoh.load("prior.pacoh").priors, whole.priors, atol=1e-6)
