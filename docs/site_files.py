"""A MkDocs hook that gives the site the repository's layout, so one link serves in both."""

import html
import json
import re
from pathlib import Path

import griffe
import jupytext
from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SHOWN = ["*.md", "docs/**/*", "benchmarks/**/*", "tutorials/**/*", "models/**/*"]
LESSONS = "tutorials/[0-9]*.py"
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# latex2mathml leaves no room around a tilde, nor after a function's name.
SPACING = {
    r"<mi>(~|&#x0007E;)</mi>": "<mo>∼</mo>",
    r"<mi>(ln|exp|cos|sin)</mi>": r'<mo lspace="0.17em" rspace="0.17em">\1</mo>',
}
ENTRY = re.compile(r"([\w.]+)(\(.*\))?(?: < (.+))?")
API_INTRODUCTION = """# API reference

These names are public, and no others. [Compatibility](docs/compatibility.md) says what that
promises."""


def on_files(files, config):
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for path in sorted(path for pattern in SHOWN for path in ROOT.glob(pattern)):
        if path.suffix in (".md", ".png", ".py", ".svg"):
            name = path.relative_to(ROOT).as_posix()
            files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    files.append(File.generated(config, "api.md", content=api_reference()))
    for source in ROOT.glob(LESSONS):
        name = source.relative_to(ROOT).with_suffix(".ipynb").as_posix()
        files.append(File.generated(config, name, content=notebook(source)))
    return files


def notebook(source):
    """A lesson without the cells that check its claims."""
    lesson = jupytext.read(source)
    lesson.cells = [cell for cell in lesson.cells if "check" not in cell.metadata.get("tags", ())]
    lesson.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return jupytext.writes(lesson, "ipynb")


def on_page_markdown(markdown, page, **_):
    path = Path(page.file.src_uri)
    if not path.with_suffix(".py").match(LESSONS):
        return markdown
    link = f"[Download this lesson as a notebook.]({path.stem}.ipynb)"
    return re.sub(r"(?m)^# .*", lambda title: f"{title[0]}\n\n{link}", markdown, count=1)


def on_page_content(page_html, **_):
    """Formulas become MathML, which browsers typeset with no script and no network."""

    def mathml(match):
        is_block = match[1] == "div"
        formula = convert(html.unescape(match[2]), display="block" if is_block else "inline")
        for pattern, spaced in SPACING.items():
            formula = re.sub(pattern, spaced, formula)
        return f"<p>{formula}</p>" if is_block else formula

    return FORMULA.sub(mathml, page_html)


def api_reference():
    """One mkdocstrings block for each line of public-api.txt."""
    lines = (ROOT / "docs" / "public-api.txt").read_text("utf-8").splitlines()
    entries = [match.groups() for line in lines if (match := ENTRY.fullmatch(line))]
    names = {name for name, _, _ in entries}
    blocks = [API_INTRODUCTION]
    for name, arguments, bases in entries:
        parents = [name[:end] for end, letter in enumerate(name) if letter == "."]
        options = {
            "heading_level": 2 + len(names.intersection(parents)),
            "merge_init_into_class": bool(arguments),
        }
        blocks.append(f"::: pyro_pacoh.{name}\n    options: {json.dumps(options)}")
        if bases:
            links = (
                f"[`{b}`][pyro_pacoh.{b}]" if b in names else f"`{b}`" for b in bases.split(", ")
            )
            blocks.append(f"It is a {' and a '.join(links)}.")
    return "\n\n".join(blocks)


class FencedExamples(griffe.Extension):
    """Marks a docstring's doctest as code; Markdown would read `>>>` as a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = r"```python\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, obj.docstring.value)
