"""Nothing that is learned may come from the held-out data."""

import textwrap

import numpy as np
import pytest
import tokenizers

from headwise.experiments import study, train
from headwise.experiments.training.data.sources import open_data
from headwise.experiments.training.settings import DataSettings
from headwise.models import HeadwiseError

_rng = np.random.default_rng(0)
WORDS = ["".join(_rng.choice(list("abcdeé"), _rng.integers(2, 8))) for _ in range(300)]
SEEN, UNSEEN = ([" ".join(_rng.choice(WORDS, 12)) for _ in range(400)] for _ in range(2))
IDS, OTHER_IDS = _rng.integers(1, 65, (2, 100_000))
COPY = r"is held out, but is a copy of training data"


def opened(folder, **settings):
    return open_data(DataSettings(**settings), folder, None, 1)


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines), "utf-8")
    return str(path)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param("\n".join(SEEN).encode(), id="the same bytes"),
        pytest.param("\r\n".join(SEEN).encode("utf-16"), id="another encoding"),
        pytest.param("<|endoftext|>".join(SEEN).encode(), id="with markers"),
        pytest.param(textwrap.fill(" ".join(SEEN), 25).encode(), id="wrapped anew"),
        pytest.param("\n".join(SEEN[::-7]).encode(), id="some lines, in another order"),
        pytest.param("\n".join(SEEN[:50] + UNSEEN[:50]).encode(), id="half of it"),
    ],
)
def test_held_out_text_that_copies_training_text_is_refused(saved, tmp_path):
    (tmp_path / "copy.txt").write_bytes(saved)
    with pytest.raises(HeadwiseError, match=rf"copy\.txt {COPY}"):
        opened(tmp_path, files=write(tmp_path / "a.txt", SEEN), held_out="copy.txt")


def test_a_copy_is_found_in_a_folder_on_either_side_and_in_the_split_at_the_end(tmp_path):
    one = write(tmp_path / "one.txt", SEEN)
    write(tmp_path / "both/a.txt", UNSEEN)
    write(tmp_path / "both/b.txt", SEEN)
    for settings, name in [
        ({"files": "both", "held_out": one}, "one"),
        ({"files": one, "held_out": "both"}, "b"),
        ({"files": [one, "both"]}, "b"),
    ]:
        with pytest.raises(HeadwiseError, match=rf"{name}\.txt {COPY}"):
            opened(tmp_path, **settings)


def test_records_may_share_a_template_but_not_what_fills_it(tmp_path):
    prompt = " ".join(SEEN[:3])
    seen, unseen = ([f"{prompt} {line}" for line in lines[3:]] for lines in (SEEN, UNSEEN))
    files = write(tmp_path / "a.txt", seen)
    assert opened(tmp_path, files=files, held_out=write(tmp_path / "b.txt", unseen)).can_train
    for training in (files, write(tmp_path / "many.txt", seen * 10)):
        with pytest.raises(HeadwiseError, match=COPY):
            opened(tmp_path, files=training, held_out=write(tmp_path / "c.txt", seen[::5]))


def test_texts_may_share_a_licence(tmp_path):
    files, held_out = write(tmp_path / "a.txt", SEEN), write(tmp_path / "b.txt", SEEN[:40] + UNSEEN)
    assert opened(tmp_path, files=files, held_out=held_out).scored_name == "the text of b.txt"


@pytest.mark.parametrize(
    "settings",
    [
        {"tokens": IDS, "held_out": IDS[65_001:70_000].astype("u1")},
        {"tokens": IDS, "held_out": IDS.reshape(-1, 50)[::-9]},
        {"tokens": IDS.reshape(-1, 8), "held_out": [OTHER_IDS.reshape(-1, 8), IDS.reshape(-1, 8)[::-9]]},
        {"tokens": [IDS, IDS[-20_000:]]},
    ],
)
def test_held_out_tokens_that_copy_training_tokens_are_refused(settings, tmp_path):
    with pytest.raises(HeadwiseError, match=f"{COPY}: 100%"):
        opened(tmp_path, **settings)


def test_padding_is_no_copy(tmp_path):
    seen, unseen = (np.pad(ids.reshape(-1, 20), ((0, 0), (0, 200))) for ids in (IDS, OTHER_IDS))
    np.testing.assert_array_equal(
        opened(tmp_path, tokens=seen, held_out=unseen).held_out("test")[0][0], unseen[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "lines"), [({}, 10), ({"test_share": 0.5}, 150)])
def test_a_fresh_tokenizer_learns_nothing_from_the_test_split(settings, lines, tmp_path):
    files = write(tmp_path / "a.txt", SEEN[:-lines] + [f"zyxwv {line}"[:60] for line in UNSEEN[:lines]])
    data = {"files": files, "length": 16, "vocab_size": 1000} | settings
    run = train(
        {"model": {"width": 8, "layers": 1}, "data": data, "training": {"steps": 0}}, out=tmp_path / "run"
    )
    learned = tokenizers.Tokenizer.from_file(str(run.folder / "model/tokenizer.json"))
    assert learned.encode("zyxwv", add_special_tokens=False).tokens == list("zyxwv")
    assert len(learned.encode(SEEN[0]).ids) < len(SEEN[0]) / 2


@pytest.mark.slow
def test_an_arm_with_a_larger_test_split_gets_a_tokenizer_that_has_not_seen_it(tmp_path):
    text = write(tmp_path / "a.txt", [*SEEN, *(f"zzzz {line} zzzz" for line in UNSEEN)])
    config = {
        "seeds": 1,
        "model": {"width": 8, "layers": 1, "heads": 2},
        "data": {"files": text, "vocab_size": 400, "length": 8, "samples": 8},
        "training": {"steps": 1, "batch": 2},
        "arms": {"half": {"data": {"test_share": 0.6}}, "usual": {}},
    }
    runs = study(config=config, out=tmp_path / "study", parallel=1)["runs"]
    files = [str(tmp_path / "study" / model / "tokenizer.json") for model in runs.model]
    assert ["zzzz" in tokenizers.Tokenizer.from_file(file).get_vocab() for file in files] == [False, True]
