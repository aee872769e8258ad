import bz2
import codecs
import datetime
import gzip
import io
import lzma
import re
import subprocess
import sys
import zipfile

import openpyxl
import pandas as pd
import pytest

from pyro_pacoh import InputError, PacohWarning, Tasks
from pyro_pacoh.tasks.files import read_table, write_table

pytestmark = pytest.mark.filterwarnings(
    "error::pyro_pacoh.PacohWarning", "ignore:.*read as Windows-1252"
)

CLEAN = "id,x,y\n007,1.5,1200\nNA,2,-3.25\nMüller,0.125,4\n007,3,5\n"
EXPECTED = [("007", 1.5, 1200), ("007", 3, 5), ("NA", 2, -3.25), ("Müller", 0.125, 4)]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        tasks = Tasks.read(path, task="id", x="x", y="y", **options)
        return list(tasks.to_frame().itertuples(index=False, name=None))

    return read


def with_inputs(*cells, sep="\t"):
    return f"id{sep}x{sep}y\n" + "".join(f"a{sep}{cell}{sep}1\n" for cell in cells)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for i, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{i}")
        for row in rows:
            sheet.append(row)
    return book


HALVES = CLEAN.encode()[:20], CLEAN.encode()[20:]
SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "R's row names": '"id" "x" "y"\n'
    + "".join(f'"{i}" "{a}" {x} {y}\n' for i, (a, x, y) in enumerate(EXPECTED)),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": codecs.BOM_UTF32_LE + CLEAN.encode("utf-32-le"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": 'Study of x, 5" disks; 2024\n\n,,\n' + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "names": CLEAN.replace("id,x,y", " ID ,X\u00a0,Y"),
    "stray spaces": CLEAN.replace("007,3", " 007 , 3"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "text formula": CLEAN.replace("007", '="007"'),
    "a note with a line break": CLEAN.replace("\n", ',"two,\nlines"\n'),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "gzip in two members, padded": b"".join(map(gzip.compress, HALVES)) + bytes(8),
    **{f"bzip2 -{level}": bz2.compress(CLEAN.encode(), level) for level in range(1, 10)},
    "bzip2 in two streams": b"".join(map(bz2.compress, HALVES)),
    "xz of UTF-16": lzma.compress(CLEAN.encode("utf-16")),
    "zip": zipped({"a.csv": CLEAN}, zipfile.ZIP_BZIP2),
    "zip of a Mac's folder": zipped(
        {"a/": "", "a/a.csv": CLEAN, "a/.DS_Store": "", "__MACOSX/a": ""}
    ),
    "a title that starts as bzip2 does": "BZh1 study\n" + CLEAN,
    "UTF-16 without a mark, under a Russian title": f"Итоги\n{CLEAN}".encode("utf-16-le"),
    "R's row names, with commas": '"id","x","y"\n'
    + "".join(f'"{i}","{a}",{x},{y}\n' for i, (a, x, y) in enumerate(EXPECTED)),
    "R's row names, and an empty last column": '"id"\t"x"\t"y"\t"note"\n'
    + "".join(f'"{i}"\t"{a}"\t{x}\t{y}\t\n' for i, (a, x, y) in enumerate(EXPECTED)),
    "wide": CLEAN.replace("\n", ",0" * 200 + "\n"),
    "a long note": CLEAN.replace("\n", "," + "word " * 30_000 + "\n"),
    "a long note, and empty rows": CLEAN.replace("\n", ',"' + "word " * 30_000 + '"\n\n'),
    "separators after some rows": CLEAN.replace("4\n", "4,,\n"),
    "a last row of spaces": CLEAN + " , ,\u00a0\n",
    "padded with NUL": CLEAN.encode() + bytes(64),
}


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_result(read, name):
    assert read(SAME[name]) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234.5", "1,000"], {}, [1234.5, 1000]),
        (["1.234,5", "1.000"], {}, [1234.5, 1000]),
        (["1\u202f234,5", "1'000", "1.000.000"], {}, [1234.5, 1000, 1e6]),
        (["12,34,567"], {}, [1234567]),
        (["−1", "(2.5)", "3-", "+4", "1E-3", ".5"], {}, [-1, -2.5, -3, 4, 0.001, 0.5]),
        (["1,5E+03"], {}, [1500]),
        (["12.3%", "5 %", "0"], {}, [0.123, 0.05, 0]),
        (["$1,200.50", "-$3", "($4)"], {}, [1200.5, -3, -4]),
        (["1.234", "2.500"], {}, [1.234, 2.5]),
        (["950", "1.200"], {"decimal": ","}, [950, 1200]),
        (["0,5"] * 60 + ["1.200"], {}, [0.5] * 60 + [1200]),
        (["1.200"] * 60 + ["0,5"], {}, [1200] * 60 + [0.5]),
        (["45323", "45335"], {}, [45323, 45335]),
        (["Q101", "Q102"], {}, ["Q101", "Q102"]),
        (["<18", "18-65", ">65"], {}, ["<18", "18-65", ">65"]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["TRUE", "false", "Wahr"], {}, [True, False, True]),
        (["007", "2"], {"categorical": ["X"]}, ["007", "2"]),
        (["7:30", "1:15 pm"], {}, [pd.Timedelta(hours=7.5), pd.Timedelta(hours=13.25)]),
    ],
)
def test_spellings_of_values(read, cells, options, expected):
    assert [x for _, x, _ in read(with_inputs(*cells), **options)] == expected


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["2024-02-01", "2024-02-13 00:00:00"], {}),
        (["2024/2/1", "2024.02.13"], {}),
        (["01/02/2024", "13/02/2024"], {}),
        (["2/1/24", "2/13/24 12:00 AM"], {}),
        (["1.2.2024", "13.02.2024"], {}),
        (["1 Feb 2024", "February 13, 2024"], {}),
        (["01-Feb-24", "13FEB2024"], {}),
        (["2024-02-01T01:00+01:00", "2024-02-13T00:00Z"], {}),
        (["24/02/01", "24/02/13"], {"dates": "ymd"}),
        (["20240201", "20240213"], {"dates": "ymd"}),
        (["45323", "2024-02-13"], {}),
        (["2024 d32", "2024 d44"], {"dates": "%Y d%j"}),
    ],
)
def test_spellings_of_dates(read, cells, options):
    days = [x for _, x, _ in read(with_inputs(*cells), **options)]
    assert days == [pd.Timestamp(2024, 2, 1), pd.Timestamp(2024, 2, 13)]


MONTHS = pd.date_range("2022-07-01", periods=18, freq="MS")
QUARTERS = pd.period_range("2022Q3", periods=6, freq="Q")
MONDAYS = pd.date_range("2020-12-14", periods=6, freq="7D")  # through a year of 53 weeks
PERIODS = {
    **{
        form: (MONTHS.strftime(form), MONTHS, {})
        for form in ("%b-%y", "%y-%b", "%b %y", "%B %Y", "%Y-%b", "%Y-%m", "%m.%Y", "%YM%m")
    },
    "%Y%m": (MONTHS.strftime("%Y%m"), MONTHS, {"dates": "ymd"}),
    "%y%m": (MONTHS.strftime("%y%m"), MONTHS, {"dates": "%y%m"}),
    "2023.1 and 2023.10": ([f"{day.year}.{day.month}" for day in MONTHS], MONTHS, {}),
    "Stata's months": ([f"{day.year}m{day.month}" for day in MONTHS], MONTHS, {}),
    **{
        form: (QUARTERS.strftime(form), QUARTERS.start_time, {})
        for form in ("%YQ%q", "%Yq%q", "%Y-Q%q", "Q%q %Y", "Q%q-%y", "%qQ%y")
    },
    "ISO weeks": (MONDAYS.strftime("%G-W%V"), MONDAYS, {}),
    "weeks in digits": (MONDAYS.strftime("%G%V"), MONDAYS, {"dates": "%G%V"}),
    "pandas's weeks": (MONDAYS.to_period("W").astype(str), MONDAYS, {}),
    "Stata's weeks": (["2022w52", "2023w1"], pd.to_datetime(["2022-12-24", "2023-01-01"]), {}),
}


@pytest.mark.parametrize("name", PERIODS)
def test_a_period_is_its_first_day(read, name):
    cells, days, options = PERIODS[name]
    assert [x for _, x, _ in read(with_inputs(*cells), **options)] == list(days)


@pytest.mark.parametrize(
    ("name", "kind"), [("Visit date", None), ("visitdate", None), ("ADMIT_DT", None), ("t", "date")]
)
def test_a_spreadsheets_serial_numbers_are_dates_where_dates_are_due(tmp_path, name, kind):
    (path := tmp_path / "t.csv").write_text(f"id,{name}\na,45323\na,45335.25\n")
    days = read_table(path, "id", {name: kind}).values[name]
    assert days.tolist() == [pd.Timestamp(2024, 2, 1), pd.Timestamp(2024, 2, 13, 6)]


@pytest.mark.parametrize("label", ["Гара", "漓流角翟", "€5", "5°C", "Łódź"])
@pytest.mark.parametrize("rows", [1, 2, 300])
def test_utf_8_is_read_as_it_is(read, label, rows):
    assert read("id,x,y\n" + f"{label},1,2\n" * rows) == [(label, 1, 2)] * rows


@pytest.mark.parametrize("label", ["é", "€5", "ÄÖÜ", "Müller"])
@pytest.mark.parametrize("rows", [1, 2, 300])
def test_windows_1252_is_read_however_untidy(read, label, rows):
    assert read(("id,x,y\n" + f"{label},1,2\n" * rows).encode("cp1252")) == [(label, 1, 2)] * rows


REFUSED = [
    ("id,x,y\n1,1,2\n.,2,3\n", "line 3"),
    ("id,x,y\n1E+17,1,2\n", "lost its last digits"),
    ("id,x,y\n900719925474099328.0,1,2\n", "lost its last digits"),
    (with_inputs("1-Jan", "1-Feb"), "a day or a year"),
    (with_inputs("2008-09", "2009-10"), "a season or a month"),
    *(
        (with_inputs(cell), "dates=")
        for cell in ("01/23", "23-01", "FY23Q1", "Mrz 23", "2023年1月")
    ),
    (with_inputs("1,234", "5"), r"'1,234'.*line 2.*1234 or 1.234.*decimal="),
    (with_inputs("1.234", sep=";"), "decimal="),
    (with_inputs("950", "1.200"), "decimal="),
    (with_inputs("1.5", "2.5", "3,5"), r"'3,5'.*line 4.*decimal mark"),
    (with_inputs("01/02/2024", "03/02/2024"), "dates='dmy' or dates='mdy'"),
    (with_inputs("24/02/01", "24/02/13"), "dates='ymd'"),
    (with_inputs("13/02/2024", "02/13/2024"), "not a date like the others"),
    (with_inputs("2024-02-01", "2024-02-30"), r"'2024-02-30'.*line 3"),
    (with_inputs("2024-02-01 10:00", "2024-02-01 10:00Z"), "zone"),
    (with_inputs("3 März 2024", "4 März 2024"), "dates="),
    (with_inputs("1", "2", "<0.5"), r"'<0.5' at task 'a', line 4.*censored and not missing"),
    ("id,x,y\na,1,2\na,2,BLQ\n", "'BLQ'.*censored="),
    (with_inputs("Jan-30", "Jan-31", "Feb-01"), "a day or a year"),
    (with_inputs("31-Dec", "1-Jan"), "a day or a year"),
    (with_inputs("2023Q4", "2023Q5"), "'2023Q5'.*line 3"),
    (with_inputs("2023-W52", "2023-W53"), "'2023-W53'.*line 3"),
    ("id,x,y\n1.23457E+17,1,2\n", "lost its last digits"),
    ("id;x;y\n7;1;2\n1,23457E+11;1;2\n", "line 3, a long number"),
    (workbook([["id", "x", "y"], [1234567890123456789, 1, 2]]), "lost its last digits"),
    (pd.DataFrame({"id": [2.0**60], "x": 1, "y": 1}).to_parquet(), "lost its last digits"),
    (workbook([["id", "x", "y"], ["a", 1, 2], ["a", "=B2+1", 2]]), r"'=B2\+1'.*line 3, a formula"),
    ('Title\n\nid,x,y,note\na,1,2,"two\nlines"\n\na,oops,2,\n', "'oops'.*line 7"),
    ("id,x,y\n" + "a,1,2\n" * 80 + "a,1,5,2\n", "Line 82 has 4 cells"),
    (with_inputs("1 kg", "2.5 kg"), "units"),
    (with_inputs("5%", "0.3"), "one unit"),
    (with_inputs("$5", "€3"), "one unit"),
    (with_inputs("1", "#N/A"), r"'x'.*task 'a', line 3.*drop_missing=True"),
    (with_inputs("1", "inf"), "infinite"),
    ("id,x,y\na,1,2\n,3,4\n", r"'id'.*line 3"),
    ("id,x,y\na,1,5,2\n", "Line 2 has 4 cells"),
    ("id,x,y\na,1,2\nb,3\n", r"'y'.*line 3"),
    ('id,x,y,note\na,1,2,"open\nb,3,4,\nc,5,6,\n', "quotation mark.*line 2"),
    ('id,x,y,note\na,1,2,ok\nb,3,4,"\nc,5,6,"\n', "quotation mark.*line 3"),
    ('id,x,y\na,1,2\nb,3,"4', "quotation mark.*line 3"),
    ("id,x,y\na,1,2\nTotal,1,2\n", "summary"),
    ("id,x,x,y\na,1,2,3\n", "2 columns are called 'x'"),
    ("Title\nid;xx;y\na;1;2\n", "no column 'x' among 'id', 'xx', 'y'"),
    ("id,x,y\n", "no rows"),
    ("", "empty"),
    (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR" + bytes(range(256)), "not plain text"),
    (CLEAN + "b,\0,1\n", "Line 6 holds a NUL byte"),
    (b"\xd0\xcf\x11\xe0rest", r"old \.xls"),
    (b"PK\x03\x04cut short", "damaged"),
    (bz2.compress(CLEAN.encode(), 1)[:-9], "cut short"),
    (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "not one table"),
    (gzip.compress(CLEAN.encode())[:-9], "damaged"),
    (pd.DataFrame({"id": [1]}).to_parquet()[:-9], "damaged"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_is_ambiguous_or_damaged_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "options", "message", "rows"),
    [
        ("id,x,y\nnorth,1,2\nnorth.,3,4\n", {}, "kept apart", 2),
        (CLEAN + CLEAN, {}, "repeats of the header", 8),
        (CLEAN + "b,,1\n", {"drop_missing": True}, "1 of 5 rows", 4),
        (CLEAN, {"drop_missing": True, "missing": [1200]}, "1 of 4 rows", 3),
        (CLEAN + "b,1,-9.00\n", {"drop_missing": True, "missing": ["-9"]}, "1 of 5 rows", 4),
        (CLEAN + "müller,1,1\n", {}, "'Müller' and 'müller'", 5),
        ("id,x,y\n3,1,2\n3.0,1,2\n", {}, "'3' and '3.0'", 2),
        ("id,x,y,z\na,1,2,3\na,2,3\n", {}, "Line 3 has only 3 cells", 2),
        (with_inputs("EU", "NA"), {}, "read as a category", 2),
        (CLEAN.encode() + "Müller,1,2\n".encode("cp1252"), {}, "encoding=", 5),
        ("id,x,y\nМосква,1,2\n".encode("cp1251"), {}, "encoding=", 1),
        ("id,x,y\n1,1,2\nNA,2,3\n", {}, "read as one task", 2),
        (with_inputs("20240201"), {}, "looks like a date", 1),
        (with_inputs("202312", "202401"), {}, "looks like a date", 2),
        ("id,x,y\n1,7,1,\n2,7,2,\n3,7,3,\n", {}, "R's row names", 3),
        ('id,x,y,z\n"a,b",1,2,3\na,2,3\n', {}, "Line 3 has only 3 cells", 2),
        (with_inputs("yes", "no", "."), {"drop_missing": True}, "1 of 3 rows", 2),
        (with_inputs("1.5", ".", ".a"), {"drop_missing": True}, "2 of 3 rows", 1),
    ],
)
def test_nothing_doubtful_passes_in_silence(read, content, options, message, rows):
    with pytest.warns(PacohWarning, match=message):
        assert len(read(content, **options)) == rows


def test_a_letter_with_a_combining_accent_is_that_letter(read):
    assert read("id,x,y\nü,1,2\nu\u0308,3,4\n") == [("ü", 1, 2), ("ü", 3, 4)]


def test_one_column_settles_the_decimal_mark_of_another(read):
    assert read("id;x;y\na;1.234;0,5\n") == [("a", 1234, 0.5)]
    assert read("id;x;y\na;1.234;0.5\n") == [("a", 1.234, 0.5)]


def test_an_odd_cell_far_down_a_long_file_is_read_like_the_others(read):
    rows = read("id,x,y\n" + "007,1,2.5\n" * 300_000 + "NA,$3,(4)\n")
    assert rows[-2:] == [("007", 1, 2.5), ("NA", 3, -4)]


def test_a_workbook_as_people_lay_it_out(read):
    rows = [[7, 1.5, 1200], [None, 3, "5"], [], ["NA", 2, "-3,25"], ["Müller", 0.125, 4]]
    book = workbook([["Read me"]], [["Title"], [], ["ID", " x", "y"], *rows])
    book["S1"]["A4"].number_format = "000"
    book["S1"].merge_cells("A4:A5")
    assert read(book) == EXPECTED


def test_sheets_and_dates_of_a_workbook(read):
    day = datetime.datetime(2024, 2, 1, 6)
    book = workbook([["id", "x", "y"], [1, 2, 3]], [["id", "x", "y"], [4, day, 6]])
    with pytest.raises(InputError, match=r"'S0', 'S1'.*sheet="):
        read(book)
    assert read(book, sheet="s1") == [("4", day, 6)]


def test_a_formula_gives_its_stored_value_but_not_a_scripts_stand_in(read):
    def storing(value):
        data = io.BytesIO()
        workbook([["id", "x", "y"], ["a", "=1+1", 3]]).save(data)
        archive = zipfile.ZipFile(data)
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
        return zipped({n: re.sub("<v ?/>|<v></v>", f"<v>{value}</v>", p) for n, p in parts.items()})

    assert read(storing(2)) == [("a", 2, 3)]
    with pytest.raises(InputError, match="formula"):
        read(storing(0))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_long_labels_and_periods_survive_writing(tmp_path, suffix):
    labels, months = [1234567890123456789, 1234567890123456790], MONTHS[:2].to_period("M")
    path = tmp_path / f"out{suffix}"
    write_table(pd.DataFrame({"id": labels, "month": months, "y": 1.0}), path)
    tasks = Tasks.read(path, task="id", x="month", y="y")
    assert list(map(int, tasks.labels)) == labels
    assert tasks.to_frame()["month"].tolist() == list(MONTHS[:2])


def test_parquet_keeps_its_types(read):
    frame = pd.DataFrame(EXPECTED, columns=["ID", "x", "y"])
    assert read(frame.set_index("ID").to_parquet()) == EXPECTED
    with pytest.raises(InputError, match="categorical="):
        read(frame.astype({"x": str}).to_parquet())


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_labels_are_written_as_text_and_read_back(tmp_path, suffix):
    labels = ["007", "NA", "=1+1", "<b>", "@me", "-5", "'=x", 'a,"b"', "Köln"]
    path = tmp_path / f"out{suffix}"
    write_table(pd.DataFrame({"id": labels, "y": 0.1}), path)
    if suffix == ".xlsx":
        cells = openpyxl.load_workbook(path).active["A"][1:]
        assert [(cell.value, cell.data_type) for cell in cells] == [(a, "s") for a in labels]
    if suffix == ".csv":
        assert "\n'=1+1," in path.read_text("utf-8")
    table = read_table(path, "id", {"y": None})
    assert table.values.to_dict("list") == {"id": labels, "y": [0.1] * len(labels)}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_failed_write_names_its_file_and_keeps_the_earlier_one(tmp_path, monkeypatch, suffix):
    frame, path = pd.DataFrame({"y": [1.0]}), tmp_path / f"out{suffix}"
    with pytest.raises(FileNotFoundError) as lost:
        write_table(frame, tmp_path / "absent" / path.name)
    assert lost.value.filename == str(tmp_path / "absent" / path.name)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("earlier")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space") as full:
        write_table(frame, path)
    assert full.value.filename == str(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "earlier")]


def test_the_reader_does_not_load_torch():
    code = "import sys, pyro_pacoh.tasks.files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_limits_in_the_target_are_censored_values(tmp_path):
    (path := tmp_path / "t.csv").write_text("id;x;y\na;1;2,5\na;2;<0,5\nb;1;> 9\nb;2;3\n")
    tasks = Tasks.read(path, task="id", x="x", y="y")
    assert tasks.y.tolist() == [2.5, 0.5, 9, 3]
    assert tasks.extras["censored"].tolist() == [0, -1, 1, 0]


@pytest.mark.parametrize("pattern", ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S.%f"])
def test_times_of_day_are_read_at_once_unless_one_is_odd(pattern, tmp_path):
    times = (pd.Timestamp("2024-02-28 06:00") + pd.to_timedelta([0, 6, 48], "h")).strftime(pattern)

    def days(cells):
        pd.DataFrame({"id": 1, "at": cells, "y": [1.5, 2.5, 4.5]}).to_csv(tmp_path / "t.csv")
        return Tasks.read(tmp_path / "t.csv", task="id", x="at", y="y").x[:, 0].tolist()

    assert days(times) == days([*times[:2], "2024-03-01 06:00:00"]) == [0, 0.25, 2]
    for odd in ("now", f"{times[2]}+01:00"):
        with pytest.raises(InputError, match="'at'"):
            days([*times[:2], odd])
