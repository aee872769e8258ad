"""Certificates for every kind of predictor, in the command line and in the report."""

import html

import numpy as np
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, ModelError, bounds
from pyro_pacoh.cli import main
from pyro_pacoh.reporting.page import report

WORLD = pacoh.datasets.Sinusoid()
ASIDE, TRAIN, FRESH = (WORLD.tasks(n, 6, seed) for seed, n in enumerate([5, 12, 40]))
OFF = bounds.error_beyond(1.0)
NETWORK = pacoh.BNN(pacoh.MLP((4,), waves=2))


def fit(model, method="map", **options):
    return pacoh.fit(model, TRAIN, method, steps=5, seed=0, progress=False, **options)


@pytest.mark.parametrize(
    "model", [pacoh.Linear(), pacoh.GP(), NETWORK], ids=["Linear", "GP", "BNN"]
)
def test_a_ready_model_is_bounded_on_its_training_tasks_once_others_set_its_units(model):
    with pytest.raises(ModelError, match="scaling=those_tasks"):
        fit(model, "vi").certify(loss=OFF)
    posterior = fit(model, "vi", scaling=ASIDE)
    assert posterior.model.data.scaling.y_shift == ASIDE.y.mean()
    assert posterior.certify(loss=OFF, draws=1).terms["KL(𝒬 ‖ 𝒫)"] > 0
    # One draw is the prior itself, and a subset can only use less of a task than all of it.
    assert posterior.bound(loss=OFF, draws=1, samples=1).terms["KL(Q ‖ P)"] == 0
    whole, part = (posterior.bound(loss=OFF, draws=2, samples=32, context_size=m) for m in (6, 1))
    assert part.terms["KL(Q ‖ P)"] < whole.terms["KL(Q ‖ P)"]
    with pytest.raises(InputError, match="not fresh"):
        posterior.certify(ASIDE[:3], loss=OFF)


def test_units_from_some_of_the_training_tasks_or_a_trend_from_all_are_refused():
    with pytest.raises(ModelError, match="cannot be told apart"):
        fit(pacoh.Linear(), "vi", scaling=TRAIN[:3]).certify(loss=OFF)
    with pytest.raises(ModelError, match=r"took .*'slopes'"):
        fit(NETWORK, "vi", scaling=pacoh.Scaling.learn(ASIDE)).certify(loss=OFF)


def test_maml_is_certified_on_fresh_tasks():
    posterior = fit(NETWORK, objective="maml")
    episodes = FRESH.split_points(4)
    errors = (
        posterior.adapt_many(episodes.context).predict(episodes.query).mean
        - episodes.query.y.numpy()
    )
    assert posterior.certify(episodes, loss=OFF).risk == pytest.approx(np.mean(abs(errors) > 1))
    with pytest.raises(InputError, match="Choose a loss"):
        posterior.certify(episodes)


@pytest.fixture(scope="module")
def line():
    return fit(pacoh.Linear())


@pytest.mark.parametrize(
    ("flags", "loss"),
    [
        ("", bounds.interval_miss(0.9)),
        ("--tolerance 1", OFF),
        ("--interval 0.5", bounds.interval_miss(0.5)),
        ("--squared-error 2", bounds.clipped_squared_error(2.0)),
        ("--log-loss -1 3", bounds.clipped_log_loss(-1, 3)),
    ],
)
def test_the_command_prints_the_librarys_certificate(
    flags, loss, line, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    line.save("prior.pacoh")
    FRESH.to_frame().to_csv("fresh.csv", index=False)
    TRAIN.to_frame().iloc[::-2].to_csv("seen.csv", index=False)
    TRAIN.to_frame().to_csv("train.csv", index=False)
    options = f"--task task --training train.csv --context-size 2 --delta 0.1 {flags}".split()
    assert main(["certify", "prior.pacoh", "fresh.csv", *options]) == 0
    expected = line.certify(FRESH, loss=loss, context_size=2, delta=0.1)
    assert capsys.readouterr().out.strip() == str(expected)
    assert main(["certify", "prior.pacoh", "seen.csv", *options]) == 1
    assert "--assume-fresh" in capsys.readouterr().err


@pytest.mark.slow
def test_the_report_quotes_the_certificate_and_says_when_it_is_a_refits(line, tmp_path):
    def page(**options):
        report(line, tmp_path / "report.html", progress=False, **options)
        return " ".join(html.unescape((tmp_path / "report.html").read_text("utf-8")).split())

    expected = line.certify(FRESH, loss=OFF, context_size=3).sentence
    assert expected in page(held_out=FRESH, loss=OFF, context_size=3)
    alone = page()
    assert "miss their 90% interval" in alone
    assert "This is for a refit" in alone
