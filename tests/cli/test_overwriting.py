"""Writing over a file keeps its permissions, and a command replaces only its own kind of file."""

import os
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

from pyro_pacoh.cli import main
from pyro_pacoh.posterior import archive
from pyro_pacoh.tasks.files import kind_of, replacing, write_table

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
FRAME = pd.DataFrame({"id": ["a, b", "c"], "y": [1.0, 2.0]})
FILES = {
    "a.pacoh": ("prior", lambda path: archive.write(path, {}, {})),
    "prior.csv": ("prior", lambda path: archive.write(path, {}, {})),
    **dict.fromkeys(
        ("a.csv", "a.tsv", "a.xlsx", "a.parquet"), ("table", lambda path: write_table(FRAME, path))
    ),
    **dict.fromkeys(("a.png", "a.svg", "a.pdf"), ("picture", lambda path: Figure().savefig(path))),
    "a.html": ("report", lambda path: path.write_text("<!doctype html>\n<p>a, b")),
    "a.py": (None, lambda path: path.write_text("import os, sys\nprint(1, 2)\n")),
}
COMMANDS = {
    "fit t.csv --task id --y y": "prior",
    "calibrate p t.csv --context-size 1": "prior",
    "predict p t.csv": "table",
    "effects p": "table",
    "evaluate p t.csv": "table",
    "backtest t.csv --task id --y y": "table",
    "report p": "report",
    "demo": "picture",
}


@pytest.mark.parametrize("name", FILES)
def test_no_command_replaces_another_kind_of_file(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    (kind, write), path = FILES[name], Path(name)
    write(path)
    before = path.read_bytes()
    assert kind_of(path) == kind
    for command in (command for command, writes in COMMANDS.items() if writes != kind):
        assert main([*command.split(), "--out", name]) == 1
        assert "would be replaced by a" in capsys.readouterr().err
    assert path.read_bytes() == before


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
@pytest.mark.parametrize("name", ["a.pacoh", "a.csv", "a.xlsx"])
def test_writing_over_a_file_keeps_its_mode(tmp_path, name, mode):
    path = tmp_path / name
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    FILES[name][1](path)
    assert path.stat().st_mode & 0o777 == mode
    assert path.stat().st_mtime > 0


@posix
def test_the_draft_of_a_private_file_is_private_and_a_new_file_is_ordinary(tmp_path):
    private, link, new, plain = (tmp_path / name for name in "abcd")
    private.touch(0o600)
    link.symlink_to(private)
    with replacing(link) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
        file.write(b"new")
    assert (link.is_symlink(), private.read_text()) == (True, "new")
    plain.touch()
    write_table(FRAME, new)
    assert new.stat().st_mode == plain.stat().st_mode
