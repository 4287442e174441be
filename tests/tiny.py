"""Tiny checkpoints in the layouts that transformers writes, made without PyTorch.

`weights/expected` holds, for each case, the tensors' names and shapes and the logits that
transformers gives in float64. `python tests/parity/oracle.py` writes those files.
"""

import json
import zlib
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

import jax
import numpy as np
import tokenizers
from cases import CASES, VOCAB
from safetensors.numpy import save_file
from scipy.special import softmax

from headwise.models import Decoder
from headwise.weights.families.translation import read_config

EXPECTED = Path(__file__).parent / "weights" / "expected"
TOKENS = np.random.RandomState(0).randint(1, VOCAB, (1, 96))
# Of the logits: enough to show any fault, and small on disk.
KEPT = np.s_[:, :, ::20]
TEXTS = (files("headwise.experiments") / "data" / "texts.txt").read_text("utf-8").splitlines()


def random_tensors(shapes):
    """Biases and gains too: fresh models have zeros and ones there, which hide faults."""
    tensors = {}
    for name, shape in shapes.items():
        noise = 0.2 * np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (noise + is_gain).astype(np.float32)
    return tensors


def expected(case):
    with np.load(EXPECTED / f"{case}.npz") as stored:
        return dict(stored)


def case_tensors(case):
    return random_tensors(json.loads(expected(case)["shapes"].item()))


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def checkpoint_folder(folder, case, *, tokenizer=False, **changes):
    write_folder(folder, CASES[case] | changes, case_tensors(case))
    if tokenizer:
        byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def random_model(case, **changes):
    """Every parameter is random. For tests that need no files and no stored logits."""
    return randomised(read_config(CASES[case] | changes))


def variant(case, **changes):
    """Likewise, with changes to the decoder's own config."""
    return randomised(replace(read_config(CASES[case]), **changes))


def randomised(config):
    model = Decoder(config, rngs=None)
    shapes = {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(model)}
    values = random_tensors({name.removesuffix(".value"): shape for name, shape in shapes.items()})
    return jax.tree.unflatten(jax.tree.structure(model), [jax.device_put(each) for each in values.values()])


_forward = jax.jit(lambda model, tokens: model(tokens).logits)


@partial(jax.jit, static_argnums=2)
def captured(model, tokens, site):
    """One compilation, where a plain call would compile each operation."""
    return model(tokens, capture=site).captured[site]


def distributions(model, tokens):
    """After each token, from the whole logits in float64. Padding on the right keeps one shape."""
    logits = np.asarray(_forward(model, np.pad(tokens, (0, 48 - len(tokens)))[None]), np.float64)
    return softmax(logits[0, : len(tokens)], axis=-1)


def _train(tokenizer, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCAB, show_progress=False, **options)
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


@cache
def byte_level_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    return _train(tokenizer, special_tokens=["<s>"], initial_alphabet=alphabet)


@cache
def sentencepiece_tokenizer():
    """Like Llama 2's: it marks spaces with ▁, puts one in front, and adds a BOS of its own."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    _train(tokenizer, special_tokens=["<s>", "<unk>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def each_prefix_once(table, texts):
    """Without the rows whose `text` has the same first `length` tokens as an earlier one."""
    tokens = [each.ids for each in byte_level_tokenizer().encode_batch(texts)]
    rows = zip(table.text, table["length"], strict=True)
    return table[[all(other[:n] != tokens[text][:n] for other in tokens[:text]) for text, n in rows]]


CHAT_TEMPLATE = (
    "{% for each in messages %}{{ bos_token + each.role + '\\n' + each.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)


def chat_folder(folder):
    """Like SmolLM2-Instruct: the tokenizer adds nothing, and the config's BOS and EOS are turn markers."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    _train(backend, special_tokens=special, initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend.save(str(checkpoint_folder(folder, "llama", bos_token_id=1, eos_token_id=2) / "tokenizer.json"))
    named = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder
