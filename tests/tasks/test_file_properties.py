"""However a table is saved, it is read as it was meant, or refused with a cure."""

import contextlib
import csv
import datetime
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_pacoh import InputError, Tasks

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)
pytestmark = pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")

labels = st.sampled_from(["007", "7", "NA", "=1+1", "<b>", "a b", 'q"r', "x;y,z", "Zoë", "1.50"])
numbers = st.builds(lambda n, k: (n / 10**k, k), st.integers(-(10**8), 10**8), st.integers(0, 4))
days = st.dates(datetime.date(1970, 1, 1), datetime.date(2060, 1, 1))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "table.csv"


@quick
@given(
    rows=st.lists(st.tuples(labels, days, numbers), min_size=1, max_size=6),
    sep=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), ("", ","), (",", "."), (" ", ","), ("'", "."), (".", ",")]),
    date=st.sampled_from(
        [("%Y-%m-%d", None), ("%d/%m/%Y", "dmy"), ("%m/%d/%Y", "mdy"), ("%d.%m.%Y", None)]
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Results, 2024"], []]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_dialects(path, rows, sep, marks, date, encoding, line_end, title, quoting):
    spell = str.maketrans(dict(zip(",.", marks, strict=True)))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sep, lineterminator=line_end, quoting=quoting)
    writer.writerows([*title, ["Id", "Day ", "y"]])
    for label, day, (y, digits) in rows:
        writer.writerow([label, day.strftime(date[0]), f"{y:,.{digits}f}".translate(spell)])
    path.write_bytes(text.getvalue().encode(encoding))

    def read(**options):
        frame = Tasks.read(path, task="id", x="day", y="y", **options).to_frame().sort_index()
        return list(zip(frame["id"], frame["day"].dt.date, frame["y"], strict=True))

    meant = [(label, day, y) for label, day, (y, _) in rows]
    assert read(decimal=marks[1], dates=date[1]) == meant
    # Without the option, 1.234 has a decimal point unless something speaks against it.
    if marks[0] != "." or sep == ";":
        try:
            outcome = read()
        except InputError as error:
            outcome = "open" if "may mean" in str(error) else error
        assert outcome in (meant, "open")


@quick
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_floats_keep_every_bit(path, values):
    path.write_text("id,x,y\n" + "".join(f"a,0,{value!r}\n" for value in values))
    assert Tasks.read(path, task="id", x="x", y="y").y.tolist() == values


PIECES = [*'0123459,;.-/:"%$ \n\ra', "2024", "NA", "true", "Feb", "e999", "\x00", "é", "pm", "٣"]


@settings(quick, max_examples=400)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), max_size=3))
def test_any_cells_give_finite_tasks_or_a_refusal(path, cells):
    path.write_bytes(("id\tx\ty\n" + "".join(f"a\t{cell}\t1\n" for cell in cells)).encode())
    with contextlib.suppress(InputError):
        assert Tasks.read(path, task="id", x="x", y="y").x.isfinite().all()
