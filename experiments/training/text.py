"""The user's text, tokenised once to disk, so that it may be larger than memory."""

import filecmp
import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import tokenizers

from ...metrics.engine.batching import Progress
from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ...weights.checkpoint import load_tokenizer, model_files
from ...weights.hosts import on_first
from ...weights.hub import file_digest
from ...weights.tokenizer import Tokenizer
from ..inputs.streams import TextFile, file_notes, text_files
from ..runs.folder import RunFolder
from ..runs.job import Job
from .sequences import Sequences
from .settings import DataSettings

_DEFAULT_VOCAB = 2048
_TOKENIZER_CHARACTERS = 10**8  # a fresh tokenizer learns from this many, shared among the files
_SEPARATOR = "<s>"


def _bare(backend: tokenizers.Tokenizer, vocab_size: int, bos: int) -> Tokenizer:
    """Returns a tokenizer for a model that does not exist yet."""
    sizes = dict.fromkeys(("context", "width", "layers", "heads", "kv_heads", "head_size", "ffn_width"), 2)
    return Tokenizer(
        backend, ModelConfig(vocab_size=vocab_size, bos_token=bos, eos_tokens=(bos,), **sizes), bos=bos
    )  # pyright: ignore[reportArgumentType]


def _read_tokenizer(name: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(name)
    except Exception as error:  # tokenizers raises no narrower type
        raise HeadwiseError(f"{name} is not a tokenizer ({error})") from None


def given_tokenizer(name: str) -> Tokenizer:
    """Loads a MODEL's tokenizer, or a `tokenizer.json`, whose BOS is its first special token or a new one."""
    if not os.path.isfile(name):
        return load_tokenizer(name)
    backend = _read_tokenizer(name)
    if not any(token.special for token in backend.get_added_tokens_decoder().values()):
        backend.add_special_tokens([_SEPARATOR])
    bos = min(number for number, token in backend.get_added_tokens_decoder().items() if token.special)
    return _bare(backend, max(backend.get_vocab().values()) + 1, bos)


def _learn_tokenizer(files: Sequence[TextFile], vocab_size: int) -> tokenizers.Tokenizer:
    def lines() -> Iterator[str]:
        for file in files:
            left = _TOKENIZER_CHARACTERS // len(files)
            for text, _ in file.pieces():
                yield text
                if (left := left - len(text)) < 0:
                    break

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_SEPARATOR], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(lines(), trainer)
    return backend


def _named(paths: Sequence[str], base: Path) -> str:
    return "the text of " + ", ".join((base / each).resolve().name for each in paths)


class Text(Sequences):
    """Documents end to end, with EOS after each, cut into sequences. Each epoch shuffles those."""

    is_ready = False
    stored_in = "data"  # the folder, within the run's, for its tokens and a fresh tokenizer

    def __init__(self, settings: DataSettings, base: Path, tokenizer: Tokenizer | None) -> None:
        self._tokenizer_path = base / os.path.expanduser(settings.tokenizer) if settings.tokenizer else None
        training, held_out = (text_files(each, base) for each in (settings.files, settings.held_out))
        if both := set(map(Path.resolve, training)) & set(map(Path.resolve, held_out)):
            raise HeadwiseError(f"data: {min(both).name} is both trained on and held out")
        self._files = {
            use: [TextFile(path, settings.encoding) for path in paths]
            for use, paths in (("training", training), ("held-out", held_out))
        }
        self.name = _named(settings.files or settings.held_out, base)
        self._scored_name = _named(settings.held_out or settings.files, base)
        self.can_train, self._test_share = bool(training), settings.test_share
        self.length, self._count, self._tokenizer = settings.length, settings.samples, tokenizer
        self.vocab_size = settings.vocab_size or _DEFAULT_VOCAB
        if tokenizer is not None:
            self.take_vocabulary(tokenizer)
        elif self.vocab_size <= 256:
            raise HeadwiseError(f"data: vocab_size must exceed 256 to hold every byte, not {self.vocab_size}")
        self._token_files: dict[str, Path] = {}

    @property
    def scored_name(self) -> str:
        return self._scored_name

    def held_out_copy(self) -> str | None:
        pairs = product(*([file.path for file in files] for files in self._files.values()))
        return next((held.name for seen, held in pairs if filecmp.cmp(seen, held, shallow=False)), None)

    def identity(self) -> object:
        given = self._tokenizer and self._tokenizer.backend.to_str()
        digests = [[file_digest(file.path) for file in files] for files in self._files.values()]
        readings = [[file.reading for file in files] for files in self._files.values()]
        return [digests, given, self.bos, self.eos, *(readings if any(map(any, readings)) else ())]

    def backend(self) -> tokenizers.Tokenizer:
        assert self._tokenizer is not None
        return self._tokenizer.backend

    def files(self) -> list[Path]:
        tokenizer = self._tokenizer_path
        given = [] if tokenizer is None else [tokenizer, *model_files(tokenizer)]
        return [*given, *(file.path for files in self._files.values() for file in files)]

    def prepare(self, job: Job, config: ModelConfig) -> None:
        folder = job.storage()
        if self._tokenizer is None:
            folder.reserve(self._stored("tokenizer.json"))
            learned = on_first(partial(self._store_tokenizer, folder))
            self._tokenizer = _bare(_read_tokenizer(str(learned)), self.vocab_size, self.bos)
        job.describe_tokenizer(self._tokenizer)
        for name in filter(self._files.get, self._files):
            job.notes.extend(file_notes(self._files[name], name))
            folder.reserve(self._stored(f"{name}.tokens"))
            with job.stage(f"tokenising the {name} text") as advance:
                path = on_first(partial(self._store_tokens, folder, name, self._tokenizer, advance))
            self._token_files[name] = path.resolve()
        self.check_splits()

    def _stored(self, name: str) -> str:
        return f"{self.stored_in}/{name}"

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    def read_tokens(self, name: str) -> list[np.ndarray]:
        return [np.memmap(self._token_files[name], self._dtype, "r")] if name in self._token_files else []

    def _store_tokenizer(self, folder: RunFolder) -> Path:
        """Learns the tokenizer, unless it is stored and intact. Learning it again must give the same one."""
        stored = self._stored("tokenizer.json")
        path, checksum = folder.path / stored, folder.checksum(stored)
        if folder.is_intact(stored) or (checksum is None and path.exists()):  # release 0.1.0 kept none
            return path
        learned = _learn_tokenizer(self._files["training"], self.vocab_size).to_str().encode()
        if checksum not in (None, hashlib.sha256(learned).hexdigest()):
            raise HeadwiseError(
                f"{path} is damaged or missing, and cannot be made again as it was; restore it, or start "
                "afresh with --overwrite"
            )
        with folder.create(stored) as stream:
            stream.write(learned)
        return path

    def _store_tokens(
        self, folder: RunFolder, name: str, tokenizer: Tokenizer, advance: Progress | None
    ) -> Path:
        files, stored = self._files[name], self._stored(f"{name}.tokens")
        if not folder.is_intact(stored):
            total, done = sum(file.path.stat().st_size for file in files), 0
            with folder.create(stored) as stream:
                lines = (piece for file in files for piece in file.pieces())
                while block := list(islice(lines, 256)):
                    encodings = tokenizer.encode_all([text for text, _ in block])
                    for encoding, (_, ended) in zip(encodings, block, strict=True):
                        ids = [*encoding.ids, self.eos] if ended else encoding.ids
                        stream.write(np.array(ids, self._dtype).tobytes())
                    done += sum(len(text) for text, _ in block)
                    if advance is not None:
                        advance(min(done / total, 0.99))
        return folder.path / stored
