"""A model class for lm-evaluation-harness. Run as a program, this is the harness's command with that class.

Texts are split, cut and decoded by the rules of the harness's own class for transformers, `HFLM`.
"""

# pyright: reportMissingImports=false

import logging
import sys
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

import jax
import numpy as np

from ..metrics.reading.continuations import continuation_scores
from ..metrics.reading.generation import Sampling, generate_in_batches
from ..models.budget import declared_budget
from ..models.decoder import Decoder
from ..models.devices.mesh import MeshSpec
from ..models.errors import HeadwiseError, parse_choice
from ..weights.files.supplied_code import Code
from ..weights.tokenizers.tokenizer import Tokenizer
from .runs.options import ModelOptions, PathName, RunOptions
from .runs.progress import progress_bar

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"headwise.experiments.harness needs lm-evaluation-harness ({error}): install headwise's `harness` "
        "extra, with `pip install '.[harness]'` in its checkout",
        name=error.name,
    ) from None

_USUAL_NEW_TOKENS = 256  # as in HFLM
_USUAL_BATCH = 16
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1.0}  # some tasks spell these defaults out
_log = logging.getLogger("lm_eval.headwise")


@register_model("headwise")
class HeadwiseLM(TemplateLM):
    """Answers the harness's requests with `pretrained`: a hub name, a folder, or a Decoder with `tokenizer`.

    `bos` says where a BOS goes. "start" puts one before each text, where cutting a long text removes it.
    "always" puts one before whatever the model reads, as training does. "never" adds none to a text. The
    default is "never" if the tokenizer adds none, "always" in headwise's own format, and otherwise "start".

    `max_length` is the most tokens that the model reads at once, by default its context. `batch_size` is the
    number of prompts that are continued at once; scoring sizes its own batches. `device`, which the harness
    always passes, has no effect: JAX chooses. The other options are those of every headwise command.
    """

    def __init__(
        self,
        pretrained: PathName | Decoder,
        *,
        tokenizer: Tokenizer | PathName | None = None,
        revision: str | None = None,
        code: Code = None,
        mesh: MeshSpec = None,
        bos: str | None = None,
        bos_token: int | str | None = None,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int = _USUAL_BATCH,
        precision: str = "highest",
        seed: int = 0,
        device: str | None = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__()
        if dtype != "float32":
            raise HeadwiseError(f"headwise computes in float32, and not in {dtype}; leave dtype out")
        RunOptions(seed, precision)
        self._subject = ModelOptions(
            pretrained, revision=revision, tokenizer=tokenizer, code=code, mesh=mesh, bos_token=bos_token
        ).open()
        self._subject.is_shared = True
        self._tokenizer, context = self._subject.tokenizer, self._subject.config.context
        if bos is None:
            bos = "never" if not self._tokenizer.adds_bos else "always" if self._tokenizer.is_own else "start"
        self.bos = parse_choice(bos, "bos", ("always", "start", "never"))
        self.max_length = context if max_length is None else max_length
        if not isinstance(self.max_length, int) or not 1 <= self.max_length <= context:
            raise HeadwiseError(f"max_length must be 1 to {context}, the model's context, not {max_length!r}")
        size = str(max_batch_size if str(batch_size).startswith("auto") else batch_size)
        if not size.isdecimal() or int(size) < 1:
            raise HeadwiseError(f"batch_size must be 'auto', or a whole number of 1 or more, not {size}")
        self.batch_size, self._precision, self._seeds = int(size), precision, np.random.default_rng(seed)

    @cached_property
    def _model(self) -> Decoder:
        """Loaded at the first request that passes its checks."""
        model = self._subject.load()
        for note in (*self._tokenizer.notes(), *self._subject.notes):
            _log.warning(note)
        return model

    @property
    def eot_token_id(self) -> int:
        """The harness uses it only to stand for an empty context."""
        return self._tokenizer.bos

    def apply_chat_template(self, *_: object, **__: object) -> NoReturn:
        raise HeadwiseError("headwise applies no chat templates; leave out --apply_chat_template")

    tokenizer_name = property(apply_chat_template)  # the harness asks for it only with a chat template

    def get_model_info(self) -> dict[str, Any]:
        """What the harness adds to the `config` of its results."""
        return {"model_sha": self._subject.origin.revision, "bos": self.bos, "max_length": self.max_length}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        bos = self.bos != "never" if add_special_tokens is None else add_special_tokens
        return self._tokenizer.encode(string, bos=bos)

    def _fitted(self, texts: Sequence[list[int]], room: int) -> list[list[int]]:
        """The last `room` tokens of each text. If the BOS always goes in front, it replaces the first."""
        if count := sum(len(text) > room for text in texts):
            _log.warning(f"{count} of {len(texts)} texts exceed {room} tokens, and are cut on the left.")
        if self.bos == "always":
            return [[self.eot_token_id, *text[-room:][1:]] for text in texts]
        return [text[-room:] for text in texts]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Each continuation's log probability after its context, and whether greedy decoding gives it."""
        if not all(request.args[1] for request in requests):
            raise HeadwiseError("a continuation is empty, so there is nothing to score; check the targets")
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if not requests:
            return []
        for strings, _, continuation in requests:
            if not 1 <= len(continuation) <= self.max_length:
                raise HeadwiseError(
                    f"a continuation must add 1 to {self.max_length} tokens to its context, but that of "
                    f"{strings!r:.60} adds {len(continuation)}"
                )
        # A context of spaces alone is empty by now: the harness has moved them to the continuation.
        whole = [(context or [self.eot_token_id]) + continuation for _, context, continuation in requests]
        texts = self._fitted(whole, self.max_length + 1)
        longest = max(map(len, texts))
        self._subject.require_memory(longest, rows=0, distributions=False, shorter="lower max_length")
        lengths = [len(continuation) for *_, continuation in requests]
        with jax.default_matmul_precision(self._precision), progress_bar("scoring", not disable_tqdm) as show:
            return continuation_scores(self._model, texts, lengths, show)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each text's log probability, from windows of `max_length` tokens that score each token once."""
        by_text = []
        for request in requests:
            # The first window gets a BOS below. Under "start" the text keeps its own too, as in HFLM.
            tokens = self.tok_encode(request.args[0])[self.bos == "always" :]
            windows = get_rolling_token_windows(tokens, self.eot_token_id, self.max_length, context_len=1)
            by_text.append([(None, *make_disjoint_window(window)) for window in windows])
        scores = iter(self._loglikelihood_tokens([each for text in by_text for each in text], disable_tqdm))
        return [sum((score for score, _ in islice(scores, len(text))), 0.0) for text in by_text]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Each prompt's continuation, up to but without a stop string or an EOS."""
        groups: dict[tuple[int, tuple[str, ...], Sampling], list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault(_generation_options(request.args[1], self.max_length), []).append(number)
        answers: dict[int, str] = {}
        with (
            jax.default_matmul_precision(self._precision),
            progress_bar("generating", not disable_tqdm) as show,
        ):
            for (count, until, sampling), numbers in groups.items():
                whole = [self.tok_encode(requests[each].args[0]) or [self.eot_token_id] for each in numbers]
                prompts = self._fitted(whole, self.max_length - count)
                self._require_cache(max(map(len, prompts)) + count, min(self.batch_size, len(prompts)))
                for place, tokens in generate_in_batches(
                    self._model,
                    prompts,
                    batch_size=self.batch_size,
                    max_new_tokens=count,
                    stops=_stop_tokens(self._tokenizer, until),
                    sampling=sampling,
                    seed=int(self._seeds.integers(2**31)),
                ):
                    answers[numbers[place]] = _text_before_stop(self._tokenizer, tokens, until)
                    show(len(answers) / len(requests))
        return [answers[number] for number in range(len(requests))]

    def _require_cache(self, length: int, prompts: int) -> None:
        size = 4 * prompts * (declared_budget(self._subject.config, length).state or 0)
        advice = "lower batch_size or max_length"
        self._subject.require_memory(length, rows=0, distributions=False, more=size, batch=1, shorter=advice)


def _generation_options(given: dict[str, Any], max_length: int) -> tuple[int, tuple[str, ...], Sampling]:
    """Reads a task's `generation_kwargs` as the most new tokens, the stop strings, and how to draw."""
    options = dict(normalize_gen_kwargs(given, _USUAL_NEW_TOKENS))
    count, until, draws = (options.pop(name) for name in ("max_gen_toks", "until", "do_sample"))
    temperature, top_k, top_p = (options.pop(name, None) for name in ("temperature", "top_k", "top_p"))
    if unknown := [name for name, value in options.items() if (name, value) not in _WITHOUT_EFFECT.items()]:
        raise HeadwiseError(
            f"headwise cannot generate with {', '.join(unknown)}; it takes until, max_gen_toks, do_sample, "
            "temperature, top_k and top_p"
        )
    if not 1 <= count < max_length:
        raise HeadwiseError(
            f"max_gen_toks must be 1 to {max_length - 1}, to leave room for a prompt, not {count}; set it "
            "with --gen_kwargs max_gen_toks=N"
        )
    if draws and not temperature:
        raise HeadwiseError("do_sample needs a temperature above 0, such as 1")
    sampling = Sampling(float(temperature), top_k, top_p) if draws else Sampling()
    return count, tuple(str(stop) for stop in until if stop), sampling


def _stop_tokens(tokenizer: Tokenizer, until: Sequence[str]) -> list[tuple[int, ...]]:
    """Token sequences that hold a stop string. They only end generation early, so one may be missed."""
    singles = [[token] for token in range(tokenizer.backend.get_vocab_size())]
    pieces = tokenizer.backend.decode_batch(singles, skip_special_tokens=False)
    found: set[tuple[int, ...]] = set()
    for stop in until:
        found.update((token,) for token, piece in enumerate(pieces) if stop in piece)
        for text in (stop, f" {stop}", f"{stop}a"):  # a neighbour changes how a string is split
            try:
                tokens = tokenizer.encode(text, bos=False)
            except HeadwiseError:  # a task's vocabulary has only its own words
                continue
            while stop in tokenizer.decode(tokens[1:]):
                tokens = tokens[1:]
            while stop in tokenizer.decode(tokens[:-1]):
                tokens = tokens[:-1]
            if stop in tokenizer.decode(tokens):
                found.add(tuple(tokens))
    return sorted(found)


def _text_before_stop(tokenizer: Tokenizer, tokens: list[int], until: Sequence[str]) -> str:
    """A stop string may be a special token, so those are left out only once the stop has been found."""

    def has_stopped(count: int) -> bool:
        text = tokenizer.decode(tokens[:count])
        return any(stop in text for stop in until)

    kept = tokens[: bisect_left(range(len(tokens)), True, key=has_stopped)]
    text = tokenizer.backend.decode(kept, skip_special_tokens=True)
    return postprocess_generated_text(text, list(until), think_end_token=None)


def main() -> None:
    """Runs the harness's own command, which then knows the model "headwise"."""
    import pytablewriter
    from lm_eval.__main__ import cli_evaluate

    class TableWriter(pytablewriter.MarkdownTableWriter):
        """Adapts the old release that can be installed beside headwise: see pyproject.toml."""

        headers = pytablewriter.MarkdownTableWriter.header_list  # the name that the harness sets

        def __init__(self) -> None:
            super().__init__()
            self._dp_extractor.max_workers = 1  # it would fork, which is unsafe beside JAX's threads

    pytablewriter.MarkdownTableWriter = TableWriter
    try:
        cli_evaluate()
    except HeadwiseError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
