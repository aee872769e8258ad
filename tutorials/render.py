"""Run tutorials as notebooks, and write each as a Markdown page with its output and figures.

python tutorials/render.py [tutorials/01_gibbs_posterior.py ...]

The title of a cell, as in `# %% The fitted lines`, is the text that stands for its figure.
"""

import base64
import io
import os
import sys
from pathlib import Path

import jupytext
import nbclient
from PIL import Image

FOLDER = Path(__file__).parent


def execute(source, **options):
    notebook = jupytext.read(source, fmt="py:percent")
    return nbclient.execute(notebook, kernel_name="python3", **options)


def shown(notebook):
    """The cells that a reader sees. Those tagged "check" only test what the text claims."""
    return [cell for cell in notebook.cells if "check" not in cell.metadata.get("tags", ())]


def write_page(source, notebook):
    for old in FOLDER.glob(f"figures/{source.stem}_*"):
        old.unlink()
    blocks, figures = [], 0
    (FOLDER / "figures").mkdir(exist_ok=True)
    for cell in shown(notebook):
        if cell.cell_type == "markdown":
            blocks.append(cell.source)
            continue
        blocks.append(f"```python\n{cell.source}\n```")
        # Progress bars go to stderr, which is left out.
        printed = "".join(each.text for each in cell.outputs if each.get("name") == "stdout")
        if printed:
            blocks.append(f"```text\n{printed.rstrip()}\n```")
        for data in (output.get("data", {}) for output in cell.outputs):
            name = f"figures/{source.stem}_{figures + 1}"
            if "image/svg+xml" in data:  # a plate diagram
                (FOLDER / (name := f"{name}.svg")).write_text(data["image/svg+xml"], "utf-8")
            elif "image/png" in data:
                save_small(base64.b64decode(data["image/png"]), FOLDER / (name := f"{name}.png"))
            else:
                continue
            figures += 1
            blocks.append(f"![{cell.metadata['title']}]({name})")
    blocks.append(f"The source of this lesson is [{source.name}]({source.name}).")
    blocks.append("<!-- `make tutorials` writes this page from that source. -->")
    source.with_suffix(".md").write_text("\n\n".join(blocks) + "\n", "utf-8")


def save_small(png, path):
    """With a palette, a figure takes a third of the space."""
    Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path)


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)  # with any but the notebook's own, the figures are lost
    for source in [Path(name) for name in sys.argv[1:]] or sorted(FOLDER.glob("[0-9]*.py")):
        print(source.name, flush=True)
        write_page(source, execute(source))
