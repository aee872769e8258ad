"""The machinery behind benchmarks/papers: runs are kept, and tables land in their places."""

import pytest

from benchmarks.papers import page, plateau, published, runs, sinc
from benchmarks.problems import rmse


def test_a_run_is_made_once_and_one_that_failed_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "FOLDER", tmp_path)
    calls = []

    @runs.kept
    def measure(name, seed):
        calls.append((name, seed))
        if len(calls) == 1:
            raise KeyboardInterrupt
        return {"rmse": seed / 2}

    with pytest.raises(KeyboardInterrupt):
        measure("`GP()`", 1)
    assert [measure("`GP()`", seed)["rmse"] for seed in (1, 1, 3, 1)] == [0.5, 0.5, 1.5, 0.5]
    assert calls == [("`GP()`", 1), ("`GP()`", 1), ("`GP()`", 3)]


def test_a_table_replaces_the_last_one_and_leaves_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE", tmp_path / "papers.md")
    page.PAGE.write_text("before\n<!-- a -->\nold\n<!-- /a -->\nafter\n", "utf-8")
    cell = page.cell([{"rmse": 1.0}, {"rmse": 3.0}], "rmse", digits=1)
    page.write({"a": page.table(["RMSE"], [[cell]])})
    table = "| RMSE |\n|---|\n| 2.0 ± 1.0 |"
    assert page.PAGE.read_text("utf-8") == f"before\n<!-- a -->\n\n{table}\n\n<!-- /a -->\nafter\n"


def test_a_figure_that_was_not_published_is_left_out():
    assert published.figure("MAML", "GCS", "rmse") == "1.90"
    assert published.figure("MAML", "GCS", "calibration_error") is None
    assert published.figure("Reptile", "GCS", "rmse") is None


def test_a_baseline_trains_for_longer_until_it_gains_too_little(monkeypatch):
    errors = {100: 1.0, 300: 0.5, 900: 0.495}
    monkeypatch.setattr(plateau, "options", lambda *case: {"steps": 100})
    monkeypatch.setattr(plateau, "trained", lambda p, m, n: {"steps": n, "validation": errors[n]})
    assert [run["steps"] for run in plateau.ladder("Sinusoid", "MLAP")] == [100, 300, 900]


def test_the_oracle_of_sinc_leaves_little_but_the_noise():
    environment, *constants = sinc.VERSIONS["As in the notebook"]
    episodes = environment.episodes(3, 40, 200)
    found = rmse(sinc.oracle(episodes, *constants), episodes.query)
    assert found == pytest.approx(sinc.NOISE, rel=0.2)
