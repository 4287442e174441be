"""A byte-level BPE, learned from the training text without its test split."""

from collections.abc import Iterator, Sequence
from math import inf

import tokenizers

from ...inputs.streams import TextFile

SEPARATOR = "<s>"
_TOKENIZER_CHARACTERS = 10**8  # it learns from this many, shared among the files
_BYTES_A_TOKEN = 4  # of English


def _tokenizer_text(files: Sequence[TextFile], end: float) -> Iterator[str]:
    """Yields the opening of each file, as far as that lies within the first `end` bytes of all the text."""
    for file in files:
        left = _TOKENIZER_CHARACTERS // len(files)
        for text, _ in file.pieces():
            if end < (size := len(text.encode())):
                text = text.encode()[: max(int(end), 0)].decode(errors="ignore")
            if text and left >= 0:
                yield text
            left, end = left - len(text), end - size
            if end <= 0 or (left < 0 and end == inf):
                break


def before_test_split(files: Sequence[TextFile], share: float, length: int) -> float:
    """Returns the bytes of text that precede the test split, or infinity if no tokenizer reads that far.

    The split is the last `share` of the tokens, in whole sequences, and so is not known before the tokenizer
    is. It is given room for twice as many bytes a token as the text from which the tokenizer learns.
    """
    size = read = 0
    for file in files:
        left = _TOKENIZER_CHARACTERS // len(files)
        for text, _ in file.pieces():
            size += len(text.encode())
            read, left = size if left >= 0 else read, left - len(text)
    end = min(int(size * (1 - share) / (1 + share)), size - 2 * length * _BYTES_A_TOKEN)
    return max(end, 0) if end < read else inf


def learn_tokenizer(files: Sequence[TextFile], end: float, vocab_size: int) -> tokenizers.Tokenizer:
    """Learns nothing from beyond the first `end` bytes of the text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[SEPARATOR], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_tokenizer_text(files, end), trainer)
    return backend
