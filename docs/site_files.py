"""A MkDocs hook that gives the site the repository's layout, so one link serves in both."""

import json
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SHOWN = ["*.md", "docs/**/*.md", "docs/**/*.png", "tutorials/**/*", "models/**/*"]
ENTRY = re.compile(r"([\w.]+)(\(.*\))?(?: < (.+))?")
API_INTRODUCTION = """# API reference

These names are public, and no others. [Compatibility](docs/compatibility.md) says what that
promises."""


def on_files(files, config):
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for path in sorted(path for pattern in SHOWN for path in ROOT.glob(pattern)):
        if path.suffix in (".md", ".png", ".py"):
            name = path.relative_to(ROOT).as_posix()
            files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    files.append(File.generated(config, "api.md", content=api_reference()))
    return files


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
