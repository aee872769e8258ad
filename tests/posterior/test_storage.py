"""Saved priors: the same after loading, safe to open, and never half written."""

import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoMultivariateNormal

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.archive import VERSION
from tests import conjugate

fit = partial(pacoh.fit, steps=4, seed=0, progress=False)
TASKS = conjugate.tasks([3, 4, 5])


def outputs(posterior):
    prediction = posterior.adapt(*TASKS[0]).predict(TASKS[1].x)
    return np.stack([prediction.mean, prediction.stddev, *prediction.sample(2, seed=0)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "prior.pacoh"
    fit(pacoh.Linear(), TASKS, "vi").save(path)
    return path


def rewritten(source, target, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(target, "w", compression) as archive:
        for name, content in (entries | change(entries)).items():
            archive.writestr(name, content)
    return target


def in_manifest(**changes):
    return lambda entries: {
        "manifest.json": json.dumps(json.loads(entries["manifest.json"]) | changes)
    }


@pytest.mark.parametrize(
    "method",
    ["map", "vi", "svgd", pacoh.NUTS(max_tree_depth=1), pacoh.AutoVI(AutoMultivariateNormal)],
    ids=lambda m: getattr(m, "name", m),
)
@pytest.mark.parametrize("make", [conjugate.model, pacoh.Linear], ids=["user", "linear"])
def test_a_loaded_prior_predicts_the_same(make, method, tmp_path):
    posterior = fit(make(), TASKS, method, chains=2, lam=2, beta=3.0)
    posterior.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh", model=make())
    np.testing.assert_array_equal(outputs(loaded), outputs(posterior))
    assert loaded.temperatures == posterior.temperatures
    assert loaded.history.equals(posterior.history)
    assert loaded.guide().keys() == posterior.guide().keys()


def test_a_fresh_process_needs_only_the_file(saved):
    script = (
        "import sys, pyro_pacoh as pacoh;"
        "print(pacoh.load(sys.argv[1]).adapt([[1, 2]], [3]).predict([[0, 1]]).mean[0])"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, saved], capture_output=True, text=True, check=True
    )
    expected = fit(pacoh.Linear(), TASKS, "vi").adapt([[1, 2]], [3]).predict([[0, 1]]).mean[0]
    assert float(printed.stdout) == pytest.approx(expected, rel=1e-12)


def test_another_precision(saved):
    single = pacoh.load(saved, dtype=torch.float32)
    assert single.priors.dtype == torch.float32
    np.testing.assert_allclose(
        outputs(single)[:2], outputs(pacoh.load(saved))[:2], rtol=1e-3, atol=1e-4
    )


def test_a_users_model_must_be_passed_again_and_match(tmp_path, saved):
    fit(conjugate.model(), TASKS).save(tmp_path / "own.pacoh")
    with pytest.raises(pacoh.ModelError, match="model="):
        pacoh.load(tmp_path / "own.pacoh")
    with pytest.raises(pacoh.ModelError, match="center"):
        pacoh.load(tmp_path / "own.pacoh", model=pacoh.Linear())
    with pytest.raises(pacoh.ModelError, match="Leave out model="):
        pacoh.load(saved, model=conjugate.model())


def own_ordinal(**levels):
    network = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    return pacoh.BNN(network, likelihood=pacoh.likelihoods.Ordinal(**levels))


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (pacoh.GP, "answer"),
        (pacoh.Linear, "kind"),
        (pacoh.BNN, "kind"),
        (lambda: pacoh.baselines.BMAML(pacoh.BNN()), "kind"),
        (lambda: pacoh.Linear(likelihood=pacoh.likelihoods.Ordinal()), "score"),
        (own_ordinal, "score"),
        (own_ordinal, "grade"),
        (partial(own_ordinal, scores=(1, 2, 3)), "grade"),
        (partial(own_ordinal, classes=4), "score"),
    ],
)
def test_the_fitted_model_opens_its_file_though_the_data_settled_its_likelihood(
    tmp_path, make, target
):
    random, model = np.random.default_rng(0), make()
    table = pd.DataFrame(
        {
            "task": np.repeat(range(4), 10),
            "x": random.normal(size=40),
            "answer": random.choice(["no", "yes"], 40),
            "kind": random.choice(["a", "b", "c"], 40),
            "score": random.choice([1, 2, 5, 7], 40),
            "grade": pd.Categorical(random.choice(["A", "B", "C"], 40), ordered=True),
        }
    )
    tasks = pacoh.Tasks.from_frame(table, task="task", x="x", y=target)
    posterior = fit(model, tasks, steps=2)
    posterior.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh", model=model)
    episodes = tasks.split_points(5)
    assert loaded.evaluate(episodes).log_density == posterior.evaluate(episodes).log_density


@pytest.mark.parametrize(
    "other", [pacoh.GP(), pacoh.BNN(), pacoh.Linear(likelihood=pacoh.likelihoods.StudentT())]
)
def test_another_ready_model_does_not_open_the_file(saved, other):
    with pytest.raises(pacoh.ModelError, match="Leave out model="):
        pacoh.load(saved, model=other)


def test_a_newer_format_says_so(saved, tmp_path):
    with pytest.raises(pacoh.FormatError, match="newer format"):
        pacoh.load(rewritten(saved, tmp_path / "new.pacoh", in_manifest(version=VERSION + 1)))


def test_a_truncated_file_says_so(saved, tmp_path):
    content = saved.read_bytes()
    for size in (0, 10, len(content) // 2, len(content) - 1):
        (tmp_path / "cut.pacoh").write_bytes(content[:size])
        with pytest.raises(pacoh.FormatError, match="truncated"):
            pacoh.load(tmp_path / "cut.pacoh")


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_flipped_bit_is_refused_or_harmless(saved, tmp_path, place, bit):
    content = bytearray(saved.read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    (tmp_path / "flipped.pacoh").write_bytes(content)
    try:
        loaded = pacoh.load(tmp_path / "flipped.pacoh")
    except pacoh.FormatError:
        return
    original = pacoh.load(saved)
    assert torch.equal(loaded.priors, original.priors)
    assert loaded.history.equals(original.history)
    assert loaded.training.digest == original.training.digest


def test_loading_runs_no_code(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    stream = io.BytesIO()
    np.save(stream, np.array([Payload()], dtype=object))
    (tmp_path / "pickle.pacoh").write_bytes(pickle.dumps(Payload()))
    with zipfile.ZipFile(saved) as file:
        (member,) = json.loads(file.read("manifest.json"))["members"]
    named = in_manifest(members=[member | {"model": {"type": "pathlib.Path", "fields": {}}}])
    for path in (
        tmp_path / "pickle.pacoh",
        rewritten(
            saved, tmp_path / "array.pacoh", lambda _: {"members/0/priors.npy": stream.getvalue()}
        ),
        rewritten(saved, tmp_path / "named.pacoh", named),
    ):
        with pytest.raises(pacoh.FormatError):
            pacoh.load(path)
    assert not (tmp_path / "ran").exists()


def test_an_oversized_file_is_refused_before_it_is_unpacked(saved, tmp_path):
    bomb = rewritten(
        saved,
        tmp_path / "bomb.pacoh",
        lambda _: {"members/0/priors.npy": bytes(10**7)},
        zipfile.ZIP_DEFLATED,
    )
    with pytest.raises(pacoh.FormatError, match="oversized"):
        pacoh.load(bomb)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with pytest.raises(pacoh.FormatError, match="damaged"):
        pacoh.load(
            rewritten(
                saved,
                tmp_path / "claim.pacoh",
                lambda _: {"members/0/priors.npy": header.getvalue()},
            )
        )


def test_a_failed_save_leaves_the_earlier_file_whole(saved, tmp_path, monkeypatch):
    path = tmp_path / "prior.pacoh"
    path.write_bytes(saved.read_bytes())

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit(conjugate.model(), TASKS).save(path)
    assert path.read_bytes() == saved.read_bytes()
    assert list(tmp_path.iterdir()) == [path]
