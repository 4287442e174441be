import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from headwise.experiments.inputs import limits, read_texts
from headwise.models.errors import HeadwiseError

PAST_A_LIMIT = {
    "bytes.txt": (limits.FILE_BYTES, lambda n: "a" * n),
    "config.toml": (limits.CONFIG_BYTES, lambda n: "#" * n),
    "rows.txt": (limits.ROWS, lambda n: "a\n" * n),
    "line.txt": (limits.CELL_LENGTH, lambda n: "a" * n),
    "cell.csv": (limits.CELL_LENGTH, lambda n: "id,text\n1," + "a" * n),
    "cell.jsonl": (limits.CELL_LENGTH, lambda n: f'"{"a" * n}"'),
    "columns.csv": (limits.COLUMNS, lambda n: "text" + ",a" * (n - 1) + "\nb" + ",b" * (n - 1)),
    "cells.csv": (limits.CELLS, lambda n: "id,text\n1,a\n" + "," * n),
    "padding.csv": (limits.CELLS, lambda n: "text" + ",a" * 9999 + "\nb,b" * (n // 9000)),
    "values.json": (limits.CELLS, lambda n: "[" + "0," * n + "0]"),
    "nested.json": (limits.JSON_DEPTH, lambda n: "[" * n + "]" * n),
    "recursive.json": (limits.JSON_DEPTH, lambda n: "[" * n * 1000),
}


_CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from headwise.experiments.inputs import read_texts
from headwise.experiments.inputs.configs import read_config
from headwise.experiments.inputs.stimuli import read_stimuli
from headwise.models import HeadwiseError
for read in [read_config] if sys.argv[1].endswith("toml") else [read_texts, read_stimuli]:
    try:
        read(sys.argv[1])
    except HeadwiseError as error:
        print(error)
"""


def assert_refused_in_2_gb(path, limit):
    lines = subprocess.run(
        [sys.executable, "-c", _CAPPED, path], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert [line.startswith(path.name) for line in lines] == [True] * (1 if path.suffix == ".toml" else 2)
    assert f"{limit.most:,} {limit.unit}" in lines[0]


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_with_the_limit_in_2_gb(saved, name):
    limit, content = PAST_A_LIMIT[name]
    assert_refused_in_2_gb(saved(name, content(limit.most + 1)), limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "piece", "count"),
    [
        (limits.COLUMNS, b"<c/>", 3_900_000),
        (limits.WORKBOOK_TAGS, b"<c/>", limits.WORKBOOK_TAGS.most),
        (limits.WORKBOOK_BYTES, b" ", limits.WORKBOOK_BYTES.most),
    ],
    ids=["columns", "tags", "bytes"],
)
def test_a_small_workbook_that_unpacks_past_a_limit_is_refused_in_2_gb(xlsx, tmp_path, limit, piece, count):
    with (
        zipfile.ZipFile(io.BytesIO(xlsx([["text"], ["a"]]))) as small,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as large,
    ):
        for name in small.namelist():
            large.writestr(
                name,
                small.read(name).replace(b"</sheetData>", b"<row>%b</row></sheetData>" % (piece * count)),
            )
    assert_refused_in_2_gb(tmp_path / "a.xlsx", limit)


def test_a_cell_at_the_limit_is_read(saved):
    text = "a" * limits.CELL_LENGTH.most
    assert read_texts(saved("a.csv", f"id,text\n1,{text}")).texts == (text,)


def test_an_endless_file_is_refused():
    with pytest.raises(HeadwiseError, match=f"{limits.FILE_BYTES.most:,} bytes"):
        read_texts("/dev/zero")


@pytest.mark.parametrize("name", ["ROWS", "CELLS"])
def test_a_workbook_past_a_limit_is_refused(refusal, xlsx, monkeypatch, name):
    limit = getattr(limits, name)._replace(most=2)
    monkeypatch.setattr(limits, name, limit)
    assert f"2 {limit.unit}" in refusal("a.xlsx", xlsx([["text"], ["a"], ["b"]]))


def test_the_manual_gives_every_limit():
    manual = (Path(__file__).parents[3] / "docs" / "input.md").read_text(encoding="utf-8")
    bounds = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert [limit for limit in bounds if f"| {limit.most:,} |" not in manual] == []
