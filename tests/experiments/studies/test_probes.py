"""The downstream task, and garden paths as numbers of a study."""

import jax
import numpy as np
import pytest
from tiny import variant

from headwise.experiments import garden_path, study
from headwise.experiments.analyses.endings.measure import ending_accuracy
from headwise.metrics.reading.choices import strongest_neuron_blocks

pytestmark = pytest.mark.slow

TEXTS = np.random.default_rng(0).integers(1, 200, (24, 8))


def test_ending_accuracy_is_that_of_a_plain_loop():
    model, right = variant("llama", layers=1), 0
    log_p = jax.jit(lambda tokens: jax.nn.log_softmax(model(tokens[None]).logits[0]))
    for first in range(6):
        group, scores = TEXTS[first::6], np.zeros((4, 4))
        for a, b in np.ndindex(4, 4):
            tokens = np.array([0, *group[a, :6], *group[b, 6:]])
            scores[a, b] = log_p(tokens)[6, tokens[7]] + log_p(tokens)[7, tokens[8]]
        right += np.sum((scores - scores.mean(0)).argmax(1) == np.arange(4))
    assert ending_accuracy(model, TEXTS, bos=0) == pytest.approx(right / 24)
    assert ending_accuracy(model, np.tile(TEXTS[0], (8, 1)), bos=0) == 0.25


def test_a_dense_models_first_choice_is_its_most_active_block_of_neurons():
    model = variant("llama", layers=2, ffn_width=34)
    hidden = np.asarray(model(np.pad(TEXTS, ((0, 0), (1, 0))), capture="ffn_hidden").captured["ffn_hidden"])
    norms = [np.linalg.norm(hidden[:, :, 1:, start : start + 8], axis=-1) for start in range(0, 32, 8)]
    chosen = strongest_neuron_blocks(model, TEXTS.tolist(), 4, bos=0)
    np.testing.assert_array_equal(chosen[..., 0], np.argmax(norms, axis=0).swapaxes(0, 1))


def test_a_studys_garden_path_numbers_are_those_of_the_command(tmp_path):
    config = {
        "seeds": 2,
        "model": {"width": 16, "layers": 1},
        "data": {"task": "grammar", "length": 16, "samples": 16},
        "training": {"steps": 20},
        "measures": ["garden_path", "endings"],
        "arms": {"dense": {}, "sparse": {"model": {"experts": {"count": 4, "top_k": 2, "width": 8}}}},
    }
    runs = study(config=config, out=tmp_path)["runs"]
    run = runs.iloc[-1]
    alone = garden_path(tmp_path / run.model, ablate_layers=None)
    assert run.reanalysis_cost == pytest.approx(alone["summary"].cost.iloc[-1], abs=1e-5)
    entropy = alone["fixation"].query("measure == 'entropy' and window == 'critical'").difference.item()
    assert run.fixation_entropy == pytest.approx(entropy)
    assert runs[["fixation_entropy", "ending_accuracy"]].notna().all(axis=None)
