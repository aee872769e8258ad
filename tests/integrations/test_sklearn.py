import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyro_pacoh as pacoh
from pyro_pacoh.integrations.sklearn import PacohClassifier, PacohRegressor

GROUP, DAY = np.repeat(np.arange(8), 5), np.tile(np.arange(5.0), 8)
X = pd.DataFrame({"id": np.array(list("abcdefgh"))[GROUP], "day": DAY}, index=np.arange(40)[::-1])
Y = 3.0 * GROUP + 2 * DAY + np.random.default_rng(0).normal(0, 0.2, 40)
TRAIN, QUICK = GROUP < 6, {"steps": 10}
ESTIMATOR = PacohRegressor(pacoh.Linear(), task="id", fit_options=QUICK)


def library(rows, y=Y):
    tasks = pacoh.Tasks.from_frame(X.assign(y=y)[rows], task="id", x="day", y="y")
    return pacoh.fit(pacoh.Linear(), tasks, seed=0, progress=False, **QUICK)


@pytest.fixture(scope="module")
def posterior():
    return library(TRAIN)


@pytest.fixture(scope="module")
def fitted():
    return pickle.loads(pickle.dumps(clone(ESTIMATOR).fit(X[TRAIN], Y[TRAIN])))


def test_a_training_group_has_its_rows_as_context_and_a_new_one_none(fitted, posterior):
    mean, stddev = fitted.predict(X, return_std=True)
    seen = posterior.adapt(DAY[:5], Y[:5]).predict(DAY[:5])
    np.testing.assert_allclose([mean[:5], stddev[:5]], [seen.mean, seen.stddev])
    np.testing.assert_allclose(mean[-5:], posterior.adapt().predict(DAY[:5]).mean)
    assert fitted.predict_frame(X).index.equals(X.index)


@pytest.mark.parametrize(("output", "task"), [("default", -1), ("pandas", "remainder__id")])
def test_known_targets_pass_through_a_pipeline(posterior, output, task):
    scale = make_column_transformer((StandardScaler(), ["day"]), remainder="passthrough")
    pipeline = make_pipeline(
        scale.set_output(transform=output), clone(ESTIMATOR).set_params(task=task)
    )
    mean = pipeline.fit(X[TRAIN], Y[TRAIN]).predict(X[-5:], known=[*Y[-5:-3], None, None, np.nan])
    np.testing.assert_allclose(mean, posterior.adapt(DAY[:2], Y[-5:-3]).predict(DAY[:5]).mean, 1e-6)


def test_under_group_k_fold_each_group_is_predicted_by_a_prior_that_never_saw_it():
    folds = GroupKFold(2)
    mean = cross_val_predict(ESTIMATOR, X, Y, groups=X["id"], cv=folds)
    train, test = next(folds.split(X, groups=X["id"]))
    prior = library(np.isin(np.arange(40), train)).adapt()
    np.testing.assert_allclose(mean[test], prior.predict(DAY[test]).mean)


def test_groups_may_come_apart_from_x(fitted):
    apart = clone(ESTIMATOR).set_params(task=None).fit(DAY[TRAIN, None], Y[TRAIN], GROUP[TRAIN])
    np.testing.assert_allclose(apart.predict(DAY[:, None], groups=GROUP), fitted.predict(X))
    with pytest.raises(pacoh.InputError, match="which group"):
        apart.score(DAY[:, None], Y)


@pytest.mark.parametrize(("kind", "y"), [(PacohRegressor, Y), (PacohClassifier, GROUP % 2)])
def test_routed_groups_reach_the_score(kind, y):
    estimator, folds = (
        kind(pacoh.Linear(), fit_options=QUICK),
        KFold(2, shuffle=True, random_state=0),
    )
    with config_context(enable_metadata_routing=True):
        routed = cross_val_score(estimator, X[["day"]], y, cv=folds, params={"groups": X["id"]})
    named = cross_val_score(estimator.set_params(task="id"), X, y, cv=folds, error_score="raise")
    np.testing.assert_allclose(routed, named, equal_nan=False)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")  # of their tiny, odd tables
@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")  # of its own look at an infinite y
@parametrize_with_checks(
    [
        kind(pacoh.Linear(), task=0, fit_options={"steps": 3, "method": "map"})
        for kind in (PacohRegressor, PacohClassifier)
    ],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": "a weight leaves the scaling as it is"
    },
)
def test_the_checks_of_scikit_learn(estimator, check):
    if sklearn.__version__.startswith("1.6.") and "positive_only_tag" in repr(check):
        pytest.skip("in 1.6 this check itself subtracts floats from integers in place")
    check(estimator)


def test_probabilities_follow_the_sorted_classes():
    y = pd.Categorical(np.where(DAY > 2, "late", "soon"), ["soon", "never", "late"])
    classifier = PacohClassifier(pacoh.Linear(), task="id", fit_options=QUICK).fit(
        X[TRAIN], y[TRAIN]
    )
    expected = library(TRAIN, y.remove_unused_categories()).adapt().predict(DAY[:5])
    assert classifier.classes_.tolist() == ["late", "soon"]
    np.testing.assert_allclose(classifier.predict_proba(X[-5:]), expected.probabilities[:, ::-1])
    assert classifier.predict(X[-5:]).tolist() == expected.labels.tolist()


def test_the_default_is_auto_and_a_binary_target_gets_its_probability(monkeypatch):
    def quick(model, tasks, **options):
        assert model == pacoh.Auto()
        return pacoh.fit(pacoh.Linear(pacoh.likelihoods.Bernoulli()), tasks, **options, **QUICK)

    monkeypatch.setattr("pyro_pacoh.integrations.sklearn.fit", quick)
    regressor = PacohRegressor(task="id").fit(X[TRAIN], DAY[TRAIN] > 2)
    expected = regressor.posterior_.adapt().predict(DAY[:5])
    predicted = regressor.predict(X[-5:], return_std=True)
    np.testing.assert_allclose(predicted, [expected.mean, expected.stddev], rtol=1e-6)


def test_misuse_is_named(fitted):
    with pytest.raises(NotFittedError):
        ESTIMATOR.predict(X)
    with pytest.raises(pacoh.InputError, match="task="):
        PacohRegressor().fit(X, Y)
    with pytest.raises(pacoh.InputError, match="Leave out groups"):
        fitted.predict(X, groups=GROUP)
    with pytest.raises(pacoh.InputError, match="PacohClassifier"):
        clone(ESTIMATOR).fit(X, X["id"])


def test_a_random_state_gives_the_seed():
    def predicted(seed):
        estimator = clone(ESTIMATOR).set_params(random_state=np.random.RandomState(seed))
        return estimator.fit(X, Y).predict(X).tolist()

    assert predicted(0) == predicted(0) != predicted(1)


def test_a_class_without_weight_has_no_say():
    y, weights = np.where(DAY > 2, "late", "soon"), np.r_[0.0, np.ones(39)]
    classifier = PacohClassifier(pacoh.Linear(), task="id", fit_options=QUICK)
    wanted = classifier.fit(X, y, sample_weight=weights).predict_proba(X)
    found = classifier.fit(X, ["junk", *y[1:]], sample_weight=weights).predict_proba(X)
    np.testing.assert_allclose(found, np.c_[np.zeros(40), wanted])
