import io
import math
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.cli import COMMANDS, main
from pyro_pacoh.cli.fit import add_arguments
from pyro_pacoh.cli.models import LIKELIHOODS, build_model
from pyro_pacoh.inference.method import Schedule

ROLES = {"task": "id", "x": ["day", "dose"], "y": "y", "covariates": ["arm"]}
COLUMNS = "--task id --x day dose --y y --covariates arm"
FIT = f"fit train.csv {COLUMNS} --model linear --steps 20 --seed 0 --quiet"
NEW = """\
note,id,arm,day,dose,y
a,007,v,2024-01-03,1.50,
b,=1+1,u,2024-01-01,0.5,4.25
c,NA,u,2024-01-02,2,
d,007,v,2024-01-01,1,3
e,=1+1,u,2024-01-09,0,
f,007,v,2024-01-02,3,NA
g,<b>,v,2024-01-02,3,1
"""


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.repeat(list("pqrstu"), 4),
            "arm": np.repeat(list("uv"), 12),
            "day": np.tile(pd.date_range("2024-01-01", periods=4), 6),
            "dose": rng.uniform(0, 3, 24),
            "y": rng.normal(4, 1, 24),
        }
    )


@pytest.fixture(scope="module")
def posterior(frame):
    tasks = pacoh.Tasks.from_frame(frame, **ROLES)
    return pacoh.fit(pacoh.Linear(), tasks, steps=20, seed=0, progress=False)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, frame, posterior):
    """Run a command line in a folder that holds train.csv, new.csv and given.pacoh."""
    monkeypatch.chdir(tmp_path)
    frame.to_csv("train.csv", index=False)
    Path("new.csv").write_text(NEW)
    posterior.save("given.pacoh")

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def expected_rows(posterior):
    """Rows a, c, e and f of new.csv, predicted one at a time."""
    new = pd.read_csv(io.StringIO(NEW), index_col="note", parse_dates=["day"])
    contexts = {"a": ["d"], "c": [], "e": ["b"], "f": ["d"]}
    return pd.concat(
        posterior.adapt(new.loc[context], covariates=new.loc[[row]])
        .predict(new.loc[[row]])
        .to_frame(0.8)
        for row, context in contexts.items()
    )


def test_fit_is_the_fit_of_the_library(run, posterior):
    assert "prior.pacoh" in run(FIT).out
    np.testing.assert_allclose(pacoh.load("prior.pacoh").priors, posterior.priors)


def test_fit_passes_its_settings_on(run):
    run(f"{FIT} --model gp --method map --lam inf --beta 2 --steps 3 --checkpoint")
    saved = pacoh.load("prior.pacoh")
    assert (type(saved.model), type(saved.method), saved.steps) == (pacoh.GP, pacoh.MAP, 3)
    assert (saved.temperatures.lam, saved.temperatures.beta) == (math.inf, 2)


def test_ctrl_c_saves_the_steps_so_far_and_resume_finishes(run, posterior, monkeypatch):
    rate = Schedule.rate

    def interrupted(schedule, step):
        if step == 7:
            raise KeyboardInterrupt
        return rate(schedule, step)

    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "rate", interrupted)
        assert "--resume" in run(FIT, status=130).out
    with pytest.warns(pacoh.ReliabilityWarning, match="never finished"):
        assert pacoh.load("prior.pacoh").steps == 7
    resumed = run(f"fit train.csv {COLUMNS} --resume --quiet")
    np.testing.assert_allclose(pacoh.load("prior.pacoh").priors, posterior.priors)
    assert resumed.err == run(f"{FIT} --out unbroken.pacoh").err  # that 20 steps are too few


def test_predict_keeps_columns_order_and_text(run, posterior):
    printed = run("predict given.pacoh new.csv --level 0.8 --out out.csv").out
    assert "4 rows of 3 tasks from 3 context rows; 1 of the tasks had none" in printed
    out = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert list(out) == [*NEW.split()[0].split(","), "mean", "stddev", "lower", "upper"]
    assert out["id"].tolist() == ["007", "NA", "'=1+1", "007"]
    assert out["dose"].tolist() == ["1.50", "2", "0", "3"]
    np.testing.assert_allclose(out.iloc[:, 6:].astype(float), expected_rows(posterior))


def test_predict_answers_in_the_dialect_of_the_table(run, posterior):
    text = NEW.replace(",", ";").replace(".", ",").replace("note", "Mean").replace("dose", "DOSE ")
    Path("new.csv").write_text("Title\n" + text, "utf-16")
    printed = run("predict given.pacoh new.csv --all-rows").out
    out = pd.read_csv(io.StringIO(printed), sep=";", decimal=",", index_col="Mean")
    assert list(out.index) == list("abcdefg")
    np.testing.assert_allclose(out["predicted_mean"].dropna(), expected_rows(posterior)["mean"])


def test_predict_writes_labels_as_text_cells(run):
    run("predict given.pacoh new.csv --out out.xlsx")
    cells = openpyxl.load_workbook("out.xlsx").active["B"][1:]
    assert [(c.value, c.data_type) for c in cells] == [
        (a, "s") for a in ("007", "NA", "=1+1", "007")
    ]


def test_predict_without_the_target_column_says_so(run, frame):
    frame.drop(columns="y").to_parquet("new.parquet")
    assert "prior alone" in run("predict given.pacoh new.parquet --out out.parquet").err
    assert pd.read_parquet("out.parquet")["day"].tolist() == frame["day"].tolist()


def test_a_short_row_is_predicted_with_a_warning(run):
    Path("new.csv").write_text("id,arm,day,dose,y\n7,u,2024-01-01,1\n")
    printed = run("predict given.pacoh new.csv")
    assert printed.err.startswith("warning: Line 2 has only 4 cells")
    assert "1 row of 1 task" in printed.err


@pytest.mark.parametrize("classes", [("no", "yes"), (False, True)])
def test_predict_classes(run, frame, classes):
    frame = frame.assign(y=[classes[int(dose > 1.5)] for dose in frame["dose"]])
    frame.to_csv("train.csv", index=False)
    frame[:4].assign(y=[*frame["y"][:3], None]).to_excel("new.xlsx", index=False)
    run(f"{FIT} --steps 2 --method map")
    out = pd.read_csv(io.StringIO(run("predict prior.pacoh new.xlsx").out))
    expected = pacoh.load("prior.pacoh").adapt(frame[:3]).predict(frame[3:4])
    np.testing.assert_allclose(out[[f"p({c})" for c in classes]], expected.probabilities)
    assert out["label"].tolist() == expected.labels.tolist()


def test_predict_from_a_context_given_apart(run, posterior):
    header, *rows = NEW.splitlines()
    Path("known.csv").write_text("\n".join([header, *(r for r in rows if r[0] in "gdb")]))
    asked = [row.rpartition(",")[0] for row in (header, *rows) if row[0] not in "gdb"]
    Path("asked.csv").write_text("\n".join([*asked, "h,007,v,2024-01-02,"]))
    printed = run("predict given.pacoh asked.csv --context known.csv --level 0.8 --drop-missing")
    assert "Dropped 1 of 5 rows" in printed.err
    out = pd.read_csv(io.StringIO(printed.out))
    np.testing.assert_allclose(out.iloc[:, 5:], expected_rows(posterior))


@pytest.mark.parametrize(
    ("flags", "model", "options"),
    [
        ("--exposure size --likelihood Poisson", "Poisson", {"exposure": "size"}),
        ("--trials size --weights w", None, {"trials": "size", "weights": "w"}),
        ("--stderr w --censored limit", None, {"stderr": "w", "censored": "limit"}),
        ("--keep-missing --x gappy", None, {"keep_missing": True, "x": ["day", "gappy"]}),
        ("--pooled arm --since-start day", None, {"pooled": "arm", "since_start": "day"}),
        ("--ordered 0 1 2 3", None, {}),
    ],
)
def test_each_table_option_gives_the_predictions_of_the_library(run, frame, flags, model, options):
    steps = np.arange(24)
    frame = frame.assign(
        y=steps * 7 // 3 % 4,
        size=4 + steps % 3,
        w=1 + steps % 2,
        limit=["none", "left", "none"] * 8,
        gappy=frame["dose"].mask(steps % 5 == 2),
    )
    if "--ordered" in flags:
        frame["y"] = pd.Categorical(frame["y"], ordered=True)
    new = frame[8:16].assign(y=frame["y"].mask(steps % 4 > 1), arm=list("uuuuwwww"))
    frame.to_csv("train.csv", index=False)
    new.to_csv("new.csv", index=False, float_format="%.17g", na_rep="NA")
    run(f"fit --task arm id train.csv --x day --y y --model linear --steps 2 --seed 0 {flags}")
    out = pd.read_csv(io.StringIO(run("predict prior.pacoh new.csv").out))

    roles = {"task": ["arm", "id"], "x": "day", "y": "y"} | options
    model = pacoh.Linear(getattr(pacoh.likelihoods, model)()) if model else pacoh.Linear()
    fitted = pacoh.fit(model, pacoh.Tasks.from_frame(frame, **roles), steps=2, seed=0)
    fitted.save("own.pacoh")  # a file leaves out pooled levels that are a part of the key
    fitted = pacoh.load("own.pacoh")
    np.testing.assert_allclose(out.iloc[:, frame.shape[1] :], fitted.predict(new).astype(float))


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        ("--steps 5 --seed 1", pacoh.Auto()),
        ("--target count --context-size 3 --by day", pacoh.Auto("count", 3, "day")),
        ("--bounds 0 none --time none --log", pacoh.Auto(bounds=(0, None), time=False, log=())),
        ("--checkpoint", pacoh.Auto()),
        ("--lam inf", pacoh.GP()),
        ("--varying", pacoh.Linear(varying=())),
    ],
)
def test_the_flags_choose_the_model(flags, model):
    assert model_of(flags) == model


def model_of(flags):
    parser = ArgumentParser()
    add_arguments(parser)
    return build_model(parser.parse_args(f"train.csv {COLUMNS} {flags}".split()))


@pytest.mark.slow
def test_auto_is_fitted_saved_and_predicts_as_in_the_library(run, frame):
    assert "--target" in run(f"fit train.csv {COLUMNS} --members mixed --seed 0 --quiet").out
    out = pd.read_csv(io.StringIO(run("predict prior.pacoh new.csv --level 0.8").out))
    tasks = pacoh.Tasks.from_frame(frame, **ROLES)
    fitted = pacoh.fit(pacoh.Auto(members=["mixed"]), tasks, seed=0, progress=False)
    np.testing.assert_allclose(out.iloc[:, 6:], expected_rows(fitted), rtol=1e-5)


def test_each_likelihood_has_a_name():
    named = {name: model_of(f"--likelihood {name}").likelihood for name in LIKELIHOODS}
    assert named["hurdle-gamma"] == pacoh.likelihoods.Hurdle(pacoh.likelihoods.Gamma())
    missing = set(pacoh.likelihoods.__all__) - {type(each).__name__ for each in named.values()}
    assert missing == {"Hypothesis", "Likelihood", "Log", "Skew"}  # for subclasses, and the warps


def test_a_refit_to_joined_tables_is_that_of_the_library(run, frame):
    frame[:16].to_csv("old.csv", index=False)
    frame[16:].to_csv("more.csv", index=False)
    run(f"fit old.csv --join more.csv {COLUMNS} --start-from given.pacoh --steps 3 --seed 1")
    tasks = pacoh.Tasks.from_frame(frame, **ROLES)
    expected = pacoh.load("given.pacoh").refit(tasks, steps=3, seed=1)
    np.testing.assert_allclose(pacoh.load("prior.pacoh").priors, expected.priors)


def test_effects_are_those_of_the_library(run, posterior):
    printed = run("effects given.pacoh --level 0.8 --out effects.csv").out
    assert "sd(dose)" in printed
    assert "Categories are compared with arm=" in printed
    out, expected = pd.read_csv("effects.csv", index_col="effect"), posterior.effects(0.8)
    assert list(out.index) == list(expected.index)
    np.testing.assert_allclose(out, expected, rtol=1e-5)


def test_evaluate_gives_the_scores_of_the_library(run, frame, posterior):
    part = frame[12:]  # has one arm only
    part.to_csv("test.csv", index=False)
    printed = run("evaluate given.pacoh test.csv --context-size 1 --by day --out s.csv").out
    scores = posterior.evaluate(pacoh.Tasks.from_frame(part, **ROLES), context_size=1, by="day")
    assert repr(scores).partition("\n")[2] in printed
    np.testing.assert_allclose(pd.read_csv("s.csv", index_col="task"), scores.per_task)


@pytest.mark.parametrize(
    ("line", "change", "message"),
    [
        (FIT.replace("train", "absent"), None, "absent.csv: No such file"),
        (FIT.replace("dose", "doze"), None, "Did you mean 'dose'"),
        (
            FIT.replace("train", "new"),
            None,
            "pass --keep-missing to model the gaps, or pass --drop",
        ),
        (f"{FIT} --out train.csv", None, "would be overwritten"),
        (f"{FIT} --out no/prior.pacoh", None, "no folder"),
        (f"{FIT} --steps 0", None, "steps must be"),
        (f"{FIT} --resume", None, "keeps its settings"),
        (f"{FIT} --start-from given.pacoh", None, "keeps its model"),
        (f"{FIT} --target count", None, "overrules a decision of auto"),
        (f"{FIT} --join train.csv", None, "--merge"),
        (f"{FIT} --model gp --varying dose", None, "Only a linear model"),
        (f"{FIT} --ordered low high", None, "Add it to --ordered"),
        ("predict given.pacoh new.csv", ("1.50", ""), "--drop-missing to leave out such rows"),
        ("predict new.csv given.pacoh", None, "new.csv"),
        ("predict given.pacoh train.csv", None, "none is left to predict"),
        ("predict given.pacoh new.csv", (",v,", ",w,"), "'w' at task '007', line 2"),
        ("predict given.pacoh new.csv", ("4.25", "inf"), "infinite value at task '=1+1', line 3"),
        ("predict given.pacoh new.csv", ("4.25", "4.2S"), "'4.2S'"),
        ("predict given.pacoh new.csv", ("2024-01-0", "2/1/202"), "--dates 'dmy' or --dates 'mdy'"),
        ("evaluate given.pacoh train.csv --context-size 9", None, "No task has a point left"),
    ],
)
def test_an_error_is_one_line(run, line, change, message):
    if change:
        Path("new.csv").write_text(NEW.replace(*change))
    (error,) = run(line, status=1).err.splitlines()
    assert error.startswith("error: ")
    assert message in error


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pyro_pacoh", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"torch", "pyro", "numpy", "pandas", "matplotlib"}
    assert all(name in result.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: pyro-pacoh {name}" in capsys.readouterr().out


def test_an_ascii_terminal_gets_the_output(run):
    Path("new.csv").write_text(NEW.replace("007", "Zoë"), "utf-8")
    command = [sys.executable, "-m", "pyro_pacoh", "predict", "given.pacoh", "new.csv"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"Zo\\xeb" in subprocess.run(command, capture_output=True, env=ascii_only).stdout


def test_the_demo_shows_a_gain_and_saves_a_picture(run):
    lines = run("demo --steps 100").out.splitlines()
    plain, learned = ([*map(float, line.split()[-3:])] for line in lines if line.startswith("GP"))
    assert learned[0] < plain[0]
    assert learned[1] > plain[1]
    assert Path("pacoh-demo.png").read_bytes().startswith(b"\x89PNG")
