"""Every tutorial runs whole, and its rendered page shows the source as it is now."""

import re
import runpy
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import pytest

from tutorials.render import shown

TUTORIALS = Path(__file__).parents[1] / "tutorials"
SOURCES = sorted(TUTORIALS.glob("[0-9]*.py"))
for_each_tutorial = pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)


def test_the_index_lists_every_tutorial():
    linked = re.findall(r"\]\((\d\w+)\.md\)", (TUTORIALS / "README.md").read_text("utf-8"))
    assert linked == [source.stem for source in SOURCES]


@for_each_tutorial
def test_the_page_is_current(source):
    page = source.with_suffix(".md").read_text("utf-8")
    cells = shown(jupytext.read(source))
    assert "assert " not in page
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    assert re.findall(r"```python\n(.*?)\n```", page, re.DOTALL) == code, "Run `make tutorials`."
    assert all(cell.source in page for cell in cells), "Run `make tutorials`."
    figures = re.findall(r"\]\((figures/.*?)\)", page)
    assert figures
    assert all((TUTORIALS / figure).exists() for figure in figures)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pyro_pacoh.PacohWarning")  # a page would not show it
@for_each_tutorial
def test_the_claims_hold(source, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYRO_PACOH_DATA", raising=False)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    runpy.run_path(str(source))
    assert not list(tmp_path.iterdir())
