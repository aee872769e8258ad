"""The report, and the commands that write it and that flag a shifted task."""

import base64
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.cli import main
from tests.diagnostics import support


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_page_is_whole_and_keeps_labels_as_text(table, tmp_path):
    frame = table.rename(columns={"dose ($)": "<script>x</script>"})
    tasks = pacoh.Tasks.from_frame(frame, task="who", x="<script>x</script>", y="level <mg/l>")
    posterior = support.fit(tasks, chosen=pacoh.Linear(), stop_after=20)
    pacoh.report(posterior, tmp_path / "report.html", folds=2, progress=False)
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "b", "link", "mg"}
    assert "level <mg/l> from <script>x</script>" in page.text
    for words in ("cut short at step 20", "no meta-learning", "all tasks pooled", "center[1]"):
        assert words in page.text
    assert len(page.sources) == 11
    for source in page.sources:
        assert base64.b64decode(source.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, count in (("train", 24), ("other", 8)):
        x, level = rng.normal(size=count * 4), rng.normal(size=count).repeat(4)
        columns = {"id": np.arange(count).repeat(4), "x": x, "y": rng.normal(x + level, 0.2)}
        pd.DataFrame(columns).to_csv(f"{name}.csv", index=False)
    Path("new.csv").write_text("id,x,y\nusual,0,0\nodd,0,30\nodd,1,\nusual,1,\nbare,1,\n")

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


FIT = "fit train.csv --task id --x x --y y --model linear --method map --steps 60 --seed 0 --quiet"


def test_predict_flags_a_task_that_is_unlike_the_training_tasks(run):
    run(f"{FIT} --shift-check")
    printed = run("predict prior.pacoh new.csv --out out.csv")
    out = pd.read_csv("out.csv", index_col="id", dtype=str, keep_default_na=False)
    assert out["shifted"].to_dict() == {"odd": "True", "usual": "False", "bare": ""}
    assert float(out["shift_p"]["odd"]) == pytest.approx(1 / 25)
    assert "'odd'" in printed.err


def test_predict_says_when_the_references_are_too_few(run):
    run(f"{FIT} --reference other.csv")
    assert "8 reference tasks" in run("predict prior.pacoh new.csv --out out.csv").err
    assert pd.read_csv("out.csv")["shifted"].isna().all()
    run("predict prior.pacoh new.csv --shift-level 0.2 --out out.xlsx")
    assert pd.read_excel("out.xlsx", index_col="id")["shifted"]["odd"]
    assert "training table" in run(f"{FIT} --reference train.csv", status=1).err


def test_a_report_without_the_training_table_says_what_is_missing(run):
    run(FIT)
    printed = run("report prior.pacoh other.csv")
    assert "count as held out" in printed.err
    assert "90% intervals cover" in printed.out
    assert "needs the training tasks" in Page("report.html").text
    assert "training table" in run("report prior.pacoh --held-out train.csv", status=1).err
    assert "overwritten" in run("report prior.pacoh train.csv --out train.csv", status=1).err


@pytest.mark.slow
def test_a_report_with_both_tables_scores_the_saved_prior_itself(run):
    run(FIT)
    run("report prior.pacoh train.csv --held-out other.csv --context-size 1")
    held_out = pacoh.Tasks.read("other.csv", task="id", x="x", y="y")
    scores = pacoh.load("prior.pacoh").evaluate(held_out, context_size=1)
    assert f"{scores.log_density:.4g}" in Page("report.html").text


@pytest.mark.slow
def test_a_mixture_is_explained_and_judged_as_a_whole(tmp_path):
    train, test = pacoh.datasets.grouped_table("sleepstudy").split(6)
    auto = pacoh.Auto(members=["mixed"], extra={"line": pacoh.Linear()})
    posterior = pacoh.fit(auto, train, steps=60, seed=0, progress=False)
    diagnosis = pacoh.report(posterior, tmp_path / "page", held_out=test, progress=False)
    page = (tmp_path / "page").read_text("utf-8")
    assert diagnosis["coverage"].value == posterior.evaluate(test)["pooled_coverage"]
    assert diagnosis["convergence"].status == "ok"
    assert diagnosis["hyper_prior"].value > 0
    assert page.count("<img") == page.count("<figure")
    for words in ("held-out log density", "To overrule", "share(noise)"):
        assert words in page
    assert "leading member" not in page
