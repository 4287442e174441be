import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

from headwise.experiments.inputs.configs import nested
from headwise.experiments.runs.files import whole_file, write_csv
from headwise.experiments.runs.folder import open_run_folder
from headwise.experiments.runs.migrations import EARLIER_VALUES
from headwise.models import HeadwiseError


def opened(path, *, overwrite=False, names=("table.csv",), **changes):
    record = {"headwise_run_format": 2, "command": "test", "options": {"layers": "0"}, "seed": 0}
    record |= {"model_revision": "a", "input_hashes": {"texts": "b"}} | changes
    return open_run_folder(path, record, list(names), overwrite)


@pytest.fixture
def finished(tmp_path):
    with opened(tmp_path) as folder:
        folder.parts("sweep")["0"] = np.arange(3)
        for name in ("table.csv", "figures/plot.png"):
            with folder.create(name) as stream:
                stream.write(b"ours")
    return tmp_path


def test_the_same_run_finds_its_parts_and_drops_a_damaged_one(finished):
    with opened(finished) as folder:
        assert folder.parts("sweep").get("0").tolist() == [0, 1, 2]
        (part,) = finished.glob(".headwise-parts/*")
        part.write_bytes(part.read_bytes()[:-4])
        assert folder.parts("sweep").get("0") is None


@pytest.mark.parametrize(("command", "is_kept"), [("surprisal", False), ("study", True)])
def test_parts_of_another_version_are_dropped_unless_they_hold_what_was_trained(tmp_path, command, is_kept):
    run = {"command": command, "options": nested(EARLIER_VALUES.get(command, {}))}
    with opened(tmp_path, **run) as folder:
        folder.parts("sweep")["0"] = np.arange(3)
        with folder.create("table.csv") as stream:
            stream.write(b"ours")
        folder.record["cache_version"] -= 1
        folder.save_record()
    with opened(tmp_path, **run) as folder:
        assert (folder.parts("sweep").get("0") is not None) == is_kept
    assert (tmp_path / "table.csv").read_bytes() == b"ours"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"options": {"layers": "1"}}, "layers was 0, now 1"),
        ({"seed": 3}, "seed was 0, now 3"),
        ({"model_revision": "z"}, "its model revision changed"),
        ({"input_hashes": {"texts": "z"}}, "its input hashes changed"),
    ],
)
def test_a_different_run_is_refused(finished, changes, message):
    with pytest.raises(HeadwiseError, match=f"{message}.*--overwrite"), opened(finished, **changes):
        pass
    assert (finished / "table.csv").read_bytes() == b"ours"


def test_overwrite_removes_only_what_headwise_wrote(finished):
    for name in ("notes.txt", "figures/mine.png"):
        (finished / name).write_text("mine")
    with opened(finished, overwrite=True, seed=1) as folder:
        assert folder.parts("sweep").get("0") is None
    left = {path.name for path in finished.rglob("[!.]*") if path.is_file()}
    assert left == {"run.json", "notes.txt", "mine.png"}


@pytest.mark.parametrize("name", ["table.csv", "run.json"])
def test_a_users_file_of_the_same_name_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(HeadwiseError, match=f"{name}.* headwise"), opened(tmp_path, overwrite=True):
        pass
    assert (tmp_path / name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("changes", "message"), [({"headwise_run_format": 3}, "newer headwise"), ({"files": ["../x"]}, "damaged")]
)
def test_a_record_that_cannot_be_trusted_is_refused(finished, changes, message):
    record = finished / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))
    with pytest.raises(HeadwiseError, match=message), opened(finished, overwrite=True):
        pass


def test_two_runs_cannot_share_a_folder_at_once(tmp_path):
    with opened(tmp_path), pytest.raises(HeadwiseError, match="in use"), opened(tmp_path):
        pass


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    def fail():
        with whole_file(tmp_path / "file") as stream:
            stream.write(b"new")
            raise OSError("disk full")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_formulas_are_escaped_and_numbers_and_gaps_are_not():
    cells = ["=1+1", "+x", "-x", "@x", "-3.5", "naïve, “quoted”", "NA"]
    stream = io.BytesIO()
    write_csv(pd.DataFrame({"=head": cells, "value": [-1.5] * 6 + [np.nan]}), stream)
    rows = list(csv.reader(io.StringIO(stream.getvalue().decode())))
    assert [row[0] for row in rows] == ["'=head", "'=1+1", "'+x", "'-x", "'@x", *cells[4:]]
    assert [row[1] for row in rows[-2:]] == ["-1.5", ""]


def test_a_carriage_return_stays_inside_its_cell():
    cells = ["a\r=1+1", "b\r\nc", "d\ne", "f\r\n"]
    write_csv(pd.DataFrame({"te\rxt": cells, "value": range(4)}), stream := io.BytesIO())
    rows = list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))
    assert rows == [["te\rxt", "value"], *([cell, str(number)] for number, cell in enumerate(cells))]
    assert stream.getvalue().endswith(b",3\n")
