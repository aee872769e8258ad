"""A MkDocs hook that gives the site the repository's layout, so one link serves in both."""

import ast
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SHOWN = ["README.md", "docs/**/*.md", "docs/**/*.png", "tutorials/**/*", "models/**/*"]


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
    """One mkdocstrings block for each public name."""
    blocks = [f"::: {name}" for name in public_names("pyro_pacoh")]
    return "\n\n".join(["# API reference", *blocks])


def public_names(package):
    """The names in a lazy package's stub, and in those of its lazy subpackages."""
    folder = ROOT.joinpath(*package.split("."))
    stub = ast.parse((folder / "__init__.pyi").read_text("utf-8"))
    for name in sorted((each.name for line in stub.body for each in line.names), key=str.lower):
        yield f"{package}.{name}"
        if (folder / name / "__init__.pyi").exists() and name.islower():
            yield from public_names(f"{package}.{name}")


class FencedExamples(griffe.Extension):
    """Marks a docstring's doctest as code; Markdown would read `>>>` as a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = r"```python\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, obj.docstring.value)
