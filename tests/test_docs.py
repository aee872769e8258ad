"""The Python examples of docs/ run, in one namespace for each page, with very short fits."""

import re
import shlex
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import cli
from pyro_pacoh.inference.method import Schedule
from tests import conjugate

DOCS = Path(__file__).parents[1] / "docs"
# A block that needs outside data or processes follows a line such as <!-- not run: the reason -->.
BLOCK = re.compile(r"(?:<!-- not run: ([^\n]+) -->\n+)?```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (*sorted(DOCS.glob("*.md")), DOCS.parent / "benchmarks/papers/research-code.md")
    if "```python" in page.read_text("utf-8")
]
STEPS = 2
WORLD = pacoh.datasets.Sinusoid()


@cache
def tasks(seed=0):
    return WORLD.tasks(n=20, m=6, seed=seed)


def fitted():
    return {"posterior": pacoh.fit(pacoh.GP(), tasks(), seed=0)}


def a_new_task():
    past, (x, y) = conjugate.tasks([4] * 5), conjugate.tasks([6], seed=1)[0]
    points = {"x": x[:2], "y": y[:2], "x_later": x[2:4], "y_later": y[2:4], "x_new": x[4:]}
    return {"posterior": pacoh.fit(conjugate.model(), past, seed=0), **points}


def research_data():
    pairs = [(x.numpy(), y.numpy()) for x, y in tasks()]
    episodes = [(x[:3], y[:3], x[3:], y[3:]) for x, y in pairs]
    return {"meta_train_data": pairs, "meta_test_data": episodes}


# What a page takes for granted, beside `pacoh`.
GIVEN = {
    "auto.md": lambda: {"tasks": tasks()},
    "diagnostics.md": lambda: (
        fitted()
        | {"tasks": tasks(), "validation": tasks(1)}
        | {"held_out_tasks": tasks(1), "new_contexts": tasks(2)}
    ),
    "inference.md": lambda: (
        a_new_task()
        | {"model": conjugate.model(), "tasks": conjugate.tasks([4] * 5)}
        | {"new_tasks": conjugate.tasks([4] * 2, seed=2)}
    ),
    "integrations.md": fitted,
    "predicting.md": fitted,
    "ready-models.md": lambda: {"tasks": tasks()},
    "research-code.md": research_data,
    "writing-models.md": a_new_task,
}


def blocks(page):
    """Each block's reason not to run, if any, and its code, with the page's line numbers."""
    text = page.read_text("utf-8")
    for match in BLOCK.finditer(text):
        yield match[1], "\n" * text.count("\n", 0, match.start(2)) + match[2]


@pytest.fixture
def short_fits(monkeypatch):
    """Every schedule is cut, so also those of refits and adaptations."""
    check = Schedule.__post_init__

    def check_and_cut(schedule):
        check(schedule)
        object.__setattr__(schedule, "steps", min(schedule.steps, STEPS))

    monkeypatch.setattr(Schedule, "__post_init__", check_and_cut)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_python_and_uses_public_names(page):
    """This is all that holds for a block that is not run."""
    public = set(re.findall(r"(?m)^[\w.]+", (DOCS / "public-api.txt").read_text("utf-8")))
    for _, code in blocks(page):
        compile(code, page, "exec")
        assert set(re.findall(r"(?<![\w\"])pacoh\.([\w.]+)", code)) <= public


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")  # the fits are too short
@pytest.mark.usefixtures("short_fits")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYRO_PACOH_DATA", raising=False)
    names = {"pacoh": pacoh, **GIVEN.get(page.name, dict)()}
    runnable = [code for reason, code in blocks(page) if not reason]
    if not runnable:
        pytest.skip("every block is marked as not run")
    try:
        for code in runnable:
            exec(compile(code, page, "exec"), names)
    finally:
        plt.close("all")
    fits = [each for each in names.values() if isinstance(each, pacoh.HyperPosterior)]
    assert all(each.steps <= STEPS and each.priors.isfinite().all() for each in fits)


@pytest.mark.slow
@pytest.mark.usefixtures("short_fits")
def test_the_commands_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    page = (DOCS / "integrations.md").read_text("utf-8")
    people = pacoh.datasets.grouped_table("sleepstudy")
    people[:8].to_frame().to_csv("sleep.csv", index=False)
    people[8:].to_frame().to_csv("test.csv", index=False)
    Path("new.csv").write_text(re.search(r"Subject,Days,Reaction\n[^`]+", page)[0], "utf-8")
    commands = [shlex.split(line) for line in re.findall(r"(?m)^pyro-pacoh (.+)", page)]
    assert {words[0] for words in commands} == set(cli.COMMANDS)
    assert [words for words in commands if cli.main(words)] == []
