"""Token ids as other tools store them. The layouts are written here as those tools' sources write them."""

import struct

import numpy as np
import pytest

from headwise.experiments import train
from headwise.experiments.training.data.sources import open_data
from headwise.experiments.training.settings import DataSettings
from headwise.models import HeadwiseError

SIX_BITS = np.random.default_rng(0).integers(1, 65, 20_000)


def megatron(folder, ids, kind="<i4", code=4):
    ids.astype(kind).tofile(folder / "ids.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 1, 2)
    (folder / "ids.idx").write_bytes(header + struct.pack("<iqqq", len(ids), 0, 0, 1))
    return {"tokens": "ids.bin"}


def llm_c(folder, ids, kind="<u2", magic=(20240520, 1), missing=0):
    header = np.pad(np.array([*magic, len(ids) + missing], "<i4"), (0, 253))
    (folder / "ids.bin").write_bytes(header.tobytes() + ids.astype(kind).tobytes())
    return {"tokens": "ids.bin"}


def bare(folder, ids, kind, name="ids.bin", **settings):
    ids.astype(kind).tofile(folder / name)
    return {"tokens": name, **settings}


def opened(folder, settings):
    return open_data(DataSettings(length=16, **settings), folder, None, 1)


@pytest.mark.parametrize(
    "write",
    [
        megatron,
        lambda *given: megatron(*given, "<u2", 8),
        llm_c,
        lambda *given: llm_c(*given, "<u4", (20240801, 7)),
        lambda *given: bare(*given, "<u4", "dolma.npy", token_type="uint32"),
        lambda *given: bare(*given, "<u2", "dolma.npy"),
        lambda *given: bare(*given, "<i8", token_type="int64"),
        lambda *given: bare(*given, "u1", token_type="uint8"),
    ],
)
def test_every_layout_gives_the_ids_that_were_written(write, tmp_path):
    data = opened(tmp_path, write(tmp_path, SIX_BITS))
    np.testing.assert_array_equal(data.read_tokens("training")[0], SIX_BITS)
    assert data.vocab_size == 65


@pytest.mark.slow
def test_no_model_of_megatrons_int32_beats_their_entropy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {
        "model": {"width": 16, "layers": 1, "heads": 2},
        "data": megatron(tmp_path, SIX_BITS) | {"length": 16, "samples": 32},
        "training": {"steps": 150, "batch": 4, "learning_rate": 0.01},
    }
    assert 5.98 < train(config, out="run")["summary"].loss[0] < 6.1


@pytest.mark.parametrize("vocabulary", [40, 256, 50_257, 128_256, 262_144])
@pytest.mark.parametrize("written", ["uint16", "uint32", "int64"])
def test_ids_of_another_width_are_refused_and_those_of_the_right_one_are_not(vocabulary, written, tmp_path):
    ids = (np.random.default_rng(0).zipf(1.1, 20_000) % min(vocabulary, np.iinfo(written).max)).astype(
        written
    )
    for read in ("uint16", "uint32", "int64"):
        settings = bare(tmp_path, ids, written, token_type=read)
        if read == written:
            assert opened(tmp_path, settings).vocab_size == int(ids.max()) + 1
        else:
            with pytest.raises(HeadwiseError, match="token_type"):
                opened(tmp_path, settings)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda *given: bare(*given, "u1"), "narrower than uint16; set data.token_type"),
        (lambda *given: llm_c(*given, missing=5), "header states 20,005 ids"),
        (lambda *given: megatron(*given, "<f4", 7), "ids.idx names no integer type"),
        (lambda folder, ids: bare(folder, np.append(0x04034B50, ids), "<u4"), "it is an archive"),
    ],
)
def test_a_file_that_holds_something_else_is_refused(write, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        opened(tmp_path, write(tmp_path, SIX_BITS))
