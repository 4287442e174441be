import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headwise.metrics.packing import Packing


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=30), st.sampled_from([None, 7]))
def test_each_text_lies_whole_in_one_pack_and_alone_in_its_segment(lengths, bos):
    texts = [list(range(index, index + length)) for index, length in enumerate(lengths)]
    packing, seen = Packing(texts, bos), []
    for pack in (packing[index] for index in range(len(packing))):
        for text, slots in pack.slots.items():
            seen.append(text)
            assert pack.tokens[slots].tolist() == [bos] * (bos is not None) + texts[text]
            assert pack.positions[slots].tolist() == list(range(len(slots)))
            assert pack.previous[slots[1:]].tolist() == slots[:-1].tolist()
            assert (
                np.flatnonzero(np.isin(pack.segments, [0, pack.segments[slots[-1]]])).tolist()
                == slots.tolist()
            )
    assert sorted(seen) == list(range(len(texts)))


def test_ragged_texts_leave_little_padding():
    lengths = np.random.default_rng(0).integers(5, 90, 500)
    packing = Packing([[1] * length for length in lengths], 0)
    assert len(packing) * packing.size < 1.05 * lengths.sum()


def test_sentences_of_many_lengths_leave_almost_no_padding():
    lengths = np.random.default_rng(0).integers(35, 70, 500)
    packing = Packing([[1] * length for length in lengths], 0)
    assert sorted(text for index in range(len(packing)) for text in packing[index].slots) == list(range(500))
    assert len(packing) * packing.size < 1.03 * lengths.sum()
