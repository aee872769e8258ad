"""Tasks, or contexts and queries, that depend on each other give no false comfort."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import Episodes, InputError, PacohWarning, Tasks, bounds
from pyro_pacoh.cli import main
from pyro_pacoh.posterior.overlaps import classes_of, overlapping, repeats, sliding
from tests.bounds.test_overlaps import KINDS

pytestmark = pytest.mark.filterwarnings(
    "error::pyro_pacoh.PacohWarning", "ignore::pyro_pacoh.ApproximationWarning"
)

QUICK = {"steps": 5, "seed": 0, "progress": False}
OFF = bounds.error_beyond(2.0)


def walks(count, seed):
    steps = np.random.default_rng(seed).normal(size=(count, 12))
    return Tasks.from_arrays([(np.arange(12.0), each.cumsum()) for each in steps])


@pytest.fixture(scope="module")
def line():
    return pacoh.fit(pacoh.Linear(), walks(30, 0), **QUICK)


def test_ordered_inputs_need_a_chosen_split(line):
    fresh, rng = walks(40, 1), np.random.default_rng(0)
    orders = [rng.permutation(12) for _ in fresh]
    shuffled = Tasks.from_arrays([(x[o], y[o]) for (x, y), o in zip(fresh, orders, strict=True)])
    no_time = Tasks.from_arrays([(rng.uniform(0, 11, 12), y) for _, y in fresh])
    for tasks, by in ((fresh, "x"), (shuffled, "x"), (no_time, "order")):
        with pytest.warns(PacohWarning, match=f"picked at random.*by='{by}'"):
            line.certify(tasks, loss=OFF, context_size=6)
    certificate = line.certify(fresh, loss=OFF, context_size=6, by="random")
    assert "picked at random, after adaptation by the exact formula" in certificate.sentence
    assert "nothing of a forecast" in " ".join(certificate.assumptions)


def test_an_input_that_is_named_as_a_time_needs_a_chosen_split():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(80) // 4, "Day": rng.random(80), "y": rng.random(80)})
    old, new = Tasks.from_frame(frame, task="id", x="Day", y="y").split(0.5)
    with pytest.warns(PacohWarning, match="by='Day'"):
        pacoh.fit(pacoh.Linear(), old, **QUICK).certify(new)


def test_episodes_are_described_by_how_they_were_split(line):
    fresh = walks(40, 1)
    forecasts, scattered = fresh.split_points(6, "x"), fresh.split_points(6)
    built_apart = Episodes(*(Tasks.from_arrays(list(part)) for part in scattered))
    for by in (None, "x"):
        assert "its earliest by x, as in these" in line.certify(forecasts, by=by).sentence
        for episodes in (scattered, built_apart):
            with pytest.warns(PacohWarning, match="lie among those to predict.*by='x'"):
                line.certify(episodes, by=by)
    calibration = line.calibrate(scattered, by="random").calibration
    assert "scattered among those to predict" in calibration.sentence
    assert "nothing of a forecast" in " ".join(calibration.assumptions)
    unordered = pacoh.datasets.Sinusoid().tasks(20, 8, seed=1).split_points(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pacoh.errors.ReliabilityWarning)
        assert "split as these episodes are" in line.certify(unordered).sentence


def windows(series, size=12, stride=3, local=True):
    starts = range(0, len(series) - size + 1, stride)
    return [(np.arange(size) + start * (not local), series[start:][:size]) for start in starts]


@pytest.mark.parametrize(("digits", "stride"), [(9, 1), (9, 9), (1, 2)])
@pytest.mark.parametrize("local", [True, False])
def test_overlapping_windows_are_traced_to_their_series(digits, stride, local):
    series = np.random.default_rng(0).normal(size=(5, 120)).cumsum(1).round(digits)
    parts = [windows(each, stride=stride, local=local) for each in series]
    found = overlapping(Tasks.from_arrays([pair for part in parts for pair in part]))
    assert found.tolist() == np.repeat(range(5), len(parts[0])).tolist()


@pytest.mark.parametrize("stride", [1, 8, -8])
@pytest.mark.parametrize("kind", ["counts", "classes", "standardised"])
def test_windows_with_little_in_each_overlap_show_all_together(kind, stride):
    rng = np.random.default_rng(0)
    draw = {"counts": rng.poisson, "classes": lambda p, n: rng.random(n) < p}.get(kind)
    series = draw(0.5, (3, 200)) * 1.0 if draw else rng.normal(size=(3, 200)).cumsum(1)
    pairs = [pair for each in series for pair in windows(each, 24, abs(stride))]
    if not draw:
        pairs = [(x, (y - y.mean()) / y.std()) for x, y in pairs]
    found = sliding(Tasks.from_arrays(pairs[:: np.sign(stride)]), np.arange(len(pairs)))
    assert not np.ptp(found.reshape(3, -1), axis=1).any()
    assert found.max() > 0


def test_windows_that_were_split_at_random_or_centred_count_as_their_series(line):
    pairs = windows(np.random.default_rng(0).normal(size=120).round(1))
    centred = Tasks.from_arrays([(x, y - y[0]) for x, y in pairs])
    for fresh in (Tasks.from_arrays(pairs).split_points(6), centred):
        with pytest.warns(PacohWarning, match="overlapping windows"):
            assert line.certify(fresh, by="random").settings["n"] == 1


def test_disjoint_parts_of_a_few_tasks_count_as_those(line):
    sources = walks(3, 1)[np.repeat(range(3), 4)]
    parts = sources.select_points(np.arange(144) % 12 // 3 == sources.owners % 4)
    with pytest.warns(PacohWarning, match="leaves 3 clusters"):
        assert line.certify(parts, by="x", context_size=1).settings["n"] == 3


def test_random_subsets_of_a_few_sources_are_traced_too():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(3, 2, 40))
    pairs = [tuple(s[:, rng.permutation(40)[:10]]) for s in sources for _ in range(30)]
    assert overlapping(Tasks.from_arrays(pairs)).tolist() == np.repeat(range(3), 30).tolist()


def growth(rng):
    return np.arange(8), np.round(100 * np.arange(8) + rng.normal(0, 5, 8))


def from_zero(rng):
    return np.arange(8), np.append(0, rng.normal(size=7).cumsum())


def retested(rng):
    return np.tile(np.arange(4), 2), np.tile(rng.integers(5, size=4), 2) + (rng.random(8) < 0.2)


@pytest.mark.parametrize("kind", [*KINDS, growth, from_zero, retested])
@pytest.mark.parametrize("count", [5, 400])
def test_independent_tasks_raise_no_alarm(kind, count):
    rng = np.random.default_rng(0)
    tasks = Tasks.from_arrays([kind(rng) for _ in range(count)])
    assert sliding(tasks, overlapping(tasks)).max() == count - 1
    chains = overlapping(Tasks.from_arrays([kind(rng) for _ in range(2000)]) + tasks)
    assert not np.isin(chains[-count:], chains[:-count]).any()
    if count > 5:
        assert repeats(tasks.split_points(0.5)) is repeats(tasks.split_points(0.5, "order")) is None


def test_windows_count_as_their_series_and_those_of_a_training_series_are_refused(line):
    series = np.random.default_rng(1).normal(size=(4, 60))
    fresh = Tasks.from_arrays([pair for each in series for pair in windows(each)])
    with pytest.warns(PacohWarning, match="overlapping windows"):
        assert line.certify(fresh, by="order").settings["n"] == 4
    assert line.certify(fresh, by="order", cluster=np.repeat(range(4), 17)).settings["n"] == 4
    with pytest.raises(InputError, match="series that the fit has seen"):
        pacoh.fit(pacoh.Linear(), fresh[::2], **QUICK).certify(fresh[1::4], by="order")


@pytest.mark.parametrize("digits", [9, 1])
@pytest.mark.parametrize("local", [True, False])
def test_a_saved_prior_knows_windows_of_its_series(digits, local, tmp_path):
    series = np.random.default_rng(2).normal(size=300).cumsum().round(digits)
    train, held_out = Tasks.from_arrays(windows(series, stride=2, local=local)).split(15)
    pacoh.fit(pacoh.Linear(), train, **QUICK).save(tmp_path / "prior")
    with pytest.raises(InputError, match="not fresh"):
        pacoh.load(tmp_path / "prior").certify(held_out, by="order", training=train)


@pytest.mark.parametrize("kind", KINDS[:5])
def test_a_query_in_its_context_is_found(kind):
    rng = np.random.default_rng(0)
    tasks = Tasks.from_arrays([kind(rng) for _ in range(50)])
    query = tasks.split_points(3).query
    for each in (query, Tasks.from_arrays(list(query))):
        assert not repeats(Episodes(tasks, each)).are_everywhere


def test_a_query_in_its_context_is_refused_and_duplicated_rows_bring_a_warning(line):
    fresh = walks(20, 1)
    leaky = Episodes(fresh.split_points(7, "order").context, fresh.split_points(6, "order").query)
    for call in (line.certify, line.calibrate):
        with pytest.raises(InputError, match="also stand in the context"):
            call(leaky, assume_fresh=True)
    with pytest.warns(PacohWarning, match="duplicated rows"):
        line.certify(fresh.with_points(fresh), by="random")


def pool(classes, seed, examples=12):
    rng = np.random.default_rng(seed)
    x = np.repeat(3 * rng.normal(size=(classes, 2)), examples, 0)
    return x + 0.5 * rng.normal(size=x.shape), np.arange(classes).repeat(examples)


def two_way(x, labels, count=100, **options):
    return pacoh.few_shot_tasks(x, labels, ways=2, shots=3, count=count, **options)


@pytest.fixture(scope="module")
def classifier():
    x, labels = pool(20, 0)
    return pacoh.fit(pacoh.Linear(), two_way(x[::2], labels[::2], 60), **QUICK)


def test_tasks_from_the_training_classes_are_refused(classifier, tmp_path):
    classifier.save(tmp_path / "prior.pacoh")
    loaded, (x, labels) = pacoh.load(tmp_path / "prior.pacoh"), pool(20, 0)
    renamed, other_examples = two_way(x, labels + 50, seed=1), two_way(x[1::2], labels[1::2])
    for tasks in (renamed, other_examples, Tasks.from_arrays(list(renamed))):
        with pytest.raises(InputError, match="not fresh"):
            loaded.certify(tasks, context_size=4, training=classifier.tasks)


def test_tasks_that_share_classes_count_as_their_classes_do(classifier):
    x, labels = pool(6, 1)
    tasks = two_way(x, labels)
    episodes = pacoh.few_shot_episodes(x, labels, ways=2, shots=2, queries=1, count=100)
    certificates = [
        classifier.certify(e) for e in (tasks, Tasks.from_arrays(list(tasks)), episodes)
    ]
    for certificate in certificates:
        assert 2.3 < certificate.settings["n"] <= 3
        assert certificate.is_vacuous
    of_the_pool = classifier.certify(tasks, cluster=False)
    assert of_the_pool.settings["n"] == 100
    assert "this same pool" in of_the_pool.sentence
    with pytest.warns(PacohWarning, match="With [23] independent tasks"):
        classifier.calibrate(episodes)
    x, labels = pool(60, 2)
    assert classifier.certify(two_way(x, labels, groups=labels // 5)).settings["n"] == 12
    assert (
        classes_of(Tasks.from_arrays([(x[:6], np.roll(labels[9:15], k)) for k in range(6)])) is None
    )


def test_certificates_from_shared_classes_hold():
    """A pair of classes is lost if either is hard, as one in five are."""
    rng, failures, naive = np.random.default_rng(0), 0, 0
    tasks = two_way(*pool(40, 0), count=300)
    classes = pd.factorize(classes_of(tasks))[0].reshape(300, 6)
    weights = bounds.clusters.clusters_of(tasks).weights()
    for _ in range(150):
        risks = (rng.random(40) < 0.2)[classes].any(1) * 1.0
        failures += bounds.betting_bound(risks, weights=weights, delta=0.1).bound < 0.36
        naive += bounds.fresh_tasks_bound(risks, delta=0.1).bound < 0.36
    assert failures <= 15 < naive


def test_no_better_than_guessing_is_vacuous_for_any_spelling_of_the_loss():
    world = pacoh.datasets.Logistic()
    posterior = pacoh.fit(
        pacoh.Linear(), world.tasks(40), "vi", scaling=world.tasks(9, 5, 2), **QUICK
    )
    fresh = world.tasks(4, 5, seed=1)
    for loss in (None, lambda p, y: p.labels != y, bounds.error_beyond(0.5)):
        assert posterior.certify(fresh, loss=loss, context_size=0).trivial == 0.5
    assert posterior.bound(loss=bounds.zero_one(), draws=1, samples=4).trivial == 0.5
    guess = posterior.certify(fresh, loss=bounds.clipped_log_loss(0, 4)).trivial
    assert guess == pytest.approx(np.log(2) / 4)


def patients(hospitals, seed):
    rng = np.random.default_rng(seed)
    place = np.repeat(np.repeat(hospitals, 2 + np.arange(len(hospitals))), 4)
    x, names = rng.normal(size=len(place)), [f"p{seed}-{i // 4}" for i in range(len(place))]
    return pd.DataFrame({"id": names, "hospital": place, "x": x, "y": x + rng.normal(size=len(x))})


def test_clusters_can_be_named_in_many_ways(tmp_path, capsys):
    roles, frame = {"task": "id", "x": "x", "y": "y"}, patients(list("efghi"), 1)
    posterior = pacoh.fit(
        pacoh.Linear(), Tasks.from_frame(patients(list("abcd"), 0), **roles), **QUICK
    )
    use = {"loss": bounds.error_beyond(1), "context_size": 2, "by": "order"}
    asked = frame[frame.index % 4 >= 2]
    errors = posterior.predict(asked, context=frame.drop(asked.index))["mean"] - asked["y"]
    risk = (errors.abs() > 1).groupby(asked["hospital"]).mean().mean()
    each = frame.groupby("id", sort=False)["hospital"].first()
    for cluster in ("hospital", frame["hospital"], each[::-1], each.to_dict(), each.tolist()):
        certificate = posterior.certify(frame, cluster=cluster, **use)
        assert (certificate.settings["n"], certificate.risk) == (5, pytest.approx(risk))
    described = Tasks.from_frame(frame, covariates="hospital", **roles)
    with pytest.warns(PacohWarning, match="had no column"):
        assert posterior.certify(described, cluster="hospital", **use).risk == pytest.approx(risk)
    with pytest.warns(PacohWarning, match="has seen the cluster of 2 of"):
        certificate = posterior.certify(frame, cluster=each.to_dict() | {"p0-0": "e"}, **use)
    assert "from one of these clusters" in certificate.sentence
    for cluster, words in [
        ("ward", "no covariate"),
        ("x", "several"),
        ([1], "one label"),
        ({}, "no"),
    ]:
        with pytest.raises(InputError, match=words):
            posterior.certify(frame, cluster=cluster, **use)
    posterior.save(tmp_path / "prior")
    frame.to_csv(tmp_path / "fresh.csv", index=False)
    assert (
        main(
            [
                "certify",
                f"{tmp_path}/prior",
                f"{tmp_path}/fresh.csv",
                "--cluster=hospital",
                "--assume-fresh",
            ]
        )
        == 0
    )
    assert "(n = 5," in capsys.readouterr().out


def test_pooled_levels_are_the_unit_where_they_are_new():
    roles = {"task": "id", "x": "x", "y": "y", "pooled": "hospital"}
    posterior = pacoh.fit(
        pacoh.Linear(), Tasks.from_frame(patients(list("abcd"), 0), **roles), **QUICK
    )
    new, known = patients(list("efghi"), 1), patients(list("abcd"), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pacoh.errors.ReliabilityWarning)
        assert posterior.certify(new).settings["n"] == 5
        assert posterior.certify(new, cluster=False).settings["n"] == 20
        assert "from these levels of 'hospital'" in posterior.certify(known).sentence
    with pytest.warns(PacohWarning, match="says nothing of a new one"):
        assert posterior.certify(known, cluster="hospital").settings["n"] == 4


@pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning")
@pytest.mark.parametrize(
    "roles", [{"task": ["hospital", "id"]}, {"task": "id", "pooled": "hospital"}]
)
def test_only_levels_that_the_fit_has_not_seen_are_called_new(roles, tmp_path):
    tasks = Tasks.from_frame(patients(list("abcd"), 0), x="x", y="y", **roles)
    pacoh.fit(pacoh.Linear(), tasks, **QUICK).save(tmp_path / "prior")
    certify = partial(pacoh.load(tmp_path / "prior").certify, training=tasks)
    new = certify(patients(list("efghi"), 1))
    assert (new.settings["n"], "a new level of 'hospital'" in new.sentence) == (5, True)
    known = certify(patients(list("abcd"), 1))
    assert (known.settings["n"], "these levels of 'hospital'" in known.sentence) == (14, True)
    for cluster in (None, "hospital"):
        with pytest.warns(PacohWarning, match="has seen the 'hospital' of 5 of"):
            mixed = certify(patients(list("abghi"), 1), cluster=cluster)
        assert "one of these levels" in mixed.sentence


def test_levels_that_cut_across_the_clusters_are_an_assumption():
    def sales(stores, products):
        rows = pd.MultiIndex.from_product(
            [stores, products, range(3)], names=["store", "item", "x"]
        )
        y = np.random.default_rng(len(rows)).normal(size=len(rows))
        return Tasks.from_frame(
            rows.to_frame().assign(y=y).reset_index(drop=True), task=["store", "item"], x="x", y="y"
        )

    posterior = pacoh.fit(pacoh.Linear(), sales([1, 2], [1, 2]), **QUICK)
    certificate = posterior.certify(sales([3, 4, 5], [3, 4, 5, 6]), by="x")
    assert certificate.settings["n"] == 3
    assert "same levels of 'item'" in " ".join(certificate.assumptions)
    without_keys = Tasks.from_arrays(list(sales([6], range(5))))
    assert posterior.certify(without_keys, by="x").settings["n"] == 5


def test_single_points_that_agree_by_rounding_link_no_tasks():
    rng, years = np.random.default_rng(0), np.arange(8.0)
    pay = np.exp(rng.normal(9, 0.3, (150, 1)) + rng.normal(0, 0.3, (150, 8)))
    pay = np.where(rng.random(pay.shape) < 0.3, pay.round(-3), pay)
    wages = np.log(pay / 2080) - np.sqrt(years) / 7
    tasks = pacoh.Tasks.from_arrays([(years, each) for each in wages])
    assert len(set(overlapping(tasks))) == 150
