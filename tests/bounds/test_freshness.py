"""Tasks that look fresh or untouched, point by point, and are not."""

import pytest

import pyro_pacoh as pacoh
from tests import conjugate

TASKS = conjugate.tasks([6] * 10)
QUICK = {"steps": 2, "seed": 0, "progress": False}
CLAIM = {"loss": pacoh.bounds.error_beyond(1.0), "context_size": 1}


def early_and_late(prefix):
    frame = TASKS.to_frame().assign(task=lambda rows: prefix + rows["task"].astype(str))
    tasks = pacoh.Tasks.from_frame(frame, task="task", x=["x0", "x1"], y="y")
    return tasks.split_points(3, by="order")


def test_later_rows_of_the_training_tasks(tmp_path):
    early, late = early_and_late("patient ")
    pacoh.fit(pacoh.Linear(), early, **QUICK).save(tmp_path / "prior.pacoh")
    with pytest.raises(pacoh.InputError, match="label of one that the fit has seen"):
        pacoh.load(tmp_path / "prior.pacoh").certify(late, training=early, **CLAIM)


def test_equal_numbers_as_labels_may_be_chance():
    early, late = early_and_late("")
    with pytest.warns(pacoh.PacohWarning, match="label of one that the fit has seen"):
        pacoh.fit(pacoh.Linear(), early, **QUICK).certify(late, **CLAIM)


@pytest.mark.parametrize("by", ["order", "random"])
def test_the_other_rows_of_tasks_without_labels(by):
    context, query = pacoh.datasets.Sinusoid().tasks(10, 6).split_points(3, by)
    with pytest.warns(pacoh.PacohWarning, match="other rows of training tasks"):
        pacoh.fit(pacoh.Linear(), context, **QUICK).certify(query, **CLAIM)


def test_copies_are_refused_even_if_assumed_fresh():
    copies = conjugate.tasks([6] * 3, seed=1)[[0, 1, 2] * 20]
    with pytest.raises(pacoh.InputError, match="copies"):
        pacoh.fit(pacoh.Linear(), TASKS, **QUICK).certify(copies, assume_fresh=True, **CLAIM)


def test_a_tuned_fit_has_no_certificate_on_its_training_tasks():
    options = {"method": "vi", "space": {"lam": [10.0, 5.0]}, "trials": 2, "folds": 2}
    tuned = pacoh.tune(conjugate.model(), TASKS, **options, **QUICK)
    with pytest.raises(pacoh.ModelError, match="tune chose"):
        tuned.posterior.certify(**CLAIM)
