from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import random_model

from headwise.metrics import Ablation, ablation_sweep, chosen_experts, slice_curvature, token_surprisals
from headwise.metrics.engine.packing import Packing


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


def test_one_long_text_does_not_put_the_short_ones_into_long_rows():
    short = [[1] * length for length in np.random.default_rng(0).integers(5, 15, 2000)]

    def pairs_of_slots(texts):
        packing = Packing(texts, 0)
        return sum(len(packing[index].tokens) ** 2 for index in range(len(packing)))

    assert pairs_of_slots([*short, [2] * 4000]) <= pairs_of_slots(short) + pairs_of_slots([[2] * 4000])


@pytest.mark.slow
def test_texts_in_several_bands_are_measured_as_they_are_in_one(monkeypatch):
    model, rng = random_model("olmoe", max_position_embeddings=512), np.random.default_rng(0)
    texts = [rng.integers(320, size=length).tolist() for length in (3, 300, 9, 5, 280, 12)]

    def measures():
        sweep = partial(ablation_sweep, model, texts, [Ablation("head", 1)], layers=[1], bos=0)
        return [
            *(each.tokens for each in token_surprisals(model, texts, bos=0, cache={})),
            chosen_experts(model, texts, bos=0)[:, 0],
            *(sweep(replace=kind).token_loss for kind in ("mean", "resample")),
            slice_curvature(model, texts, bos=0, planes=1, layers=[0]).proxy,
        ]

    together = measures()
    assert len(Packing(texts, 0).bands) == 1
    for name in ("engine.packing.COMPILATION_COST", "reading.slices._COMPILATION_COST"):
        monkeypatch.setattr(f"headwise.metrics.{name}", -1000)
    assert len(Packing(texts, 0).bands) == 2
    for apart, expected in zip(measures(), together, strict=True):
        np.testing.assert_allclose(apart, expected, atol=1e-4, rtol=1e-4)
