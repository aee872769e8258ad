"""Runs entries of the gallery, and rewrites their cards' plate diagrams, pictures and output.

It needs Graphviz's `dot`, the extra "tutorials", and whatever the entries need.
"""

import argparse
import io
import re
import runpy
import textwrap
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pyro
from PIL import Image

GALLERY = Path(__file__).parent
ENTRIES = sorted(path.parent.name for path in GALLERY.glob("*/model.py"))
OUTPUT = re.compile(r"```console\n.*?```", re.DOTALL)


def load(name):
    return runpy.run_path(str(GALLERY / name / "model.py"))


def diagram(entry):
    """One task of three points, since a loop over either gives a node for each."""
    tasks = entry["read_tasks"]()
    model, task = entry["model"].bind(tasks), tasks[:1]
    task = task.select_points([i < 3 for i in range(len(task.x))])
    graph = pyro.render_model(model.generative(task, observed=True))
    # With many hyper-parameters, one row of them would be too wide to read.
    graph.attr(dpi="72", rankdir="LR", nodesep="0.12")
    graph.body = [line.replace('label="task0/', 'label="') for line in graph.body]
    return graph


def output(name, entry):
    """What the script shows in a terminal, warnings included. It leaves its figure open."""
    start = time.process_time()
    with redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as issued:
        entry["run"]()
    lines = [f"$ python models/{name}/model.py    # {time.process_time() - start:.0f} s"]
    lines += [textwrap.fill(f"{each.category.__name__}: {each.message}", 100) for each in issued]
    return "\n".join(["```console", *lines, printed.getvalue().rstrip(), "```"])


def save(png, path):
    """With a palette, which makes the file a third of the size."""
    Image.open(io.BytesIO(png)).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path)


def render(name, diagram_only=False):
    entry, folder = load(name), GALLERY / name
    save(diagram(entry).pipe(format="png"), folder / "diagram.png")
    if diagram_only:
        return
    shown, card = output(name, entry), folder / "README.md"
    card.write_text(OUTPUT.sub(lambda _: shown, card.read_text("utf-8")), "utf-8")
    plt.savefig(picture := io.BytesIO(), dpi=80)
    plt.close("all")
    save(picture.getvalue(), folder / "picture.png")
    print(shown, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", default=ENTRIES, help="by default, all")
    parser.add_argument("--diagrams", action="store_true", help="fit nothing")
    arguments = parser.parse_args()
    pd.set_option("display.max_columns", None, "display.width", 120)
    for name in arguments.entries:
        render(name, arguments.diagrams)
