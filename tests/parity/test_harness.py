"""The tasks are local files, made of model-written text."""

import json
import subprocess
import sys
from functools import partial

import datasets
import jax
import numpy as np
import own_ideas
import pytest
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scipy.special import log_softmax
from tiny import (
    TEXTS,
    byte_level_tokenizer,
    checkpoint_folder,
    randomised,
    sentencepiece_tokenizer,
    variant,
)
from transformers import PreTrainedTokenizerFast

from headwise.experiments.harness import HeadwiseLM, main
from headwise.experiments.training.data.base import numbered_words, word_tokenizer
from headwise.metrics.reading.generation import Sampling, generate_in_batches
from headwise.models import HeadwiseError
from headwise.models.own_code import Own
from headwise.models.own_parts import with_parts
from headwise.weights import Tokenizer, load_model, load_tokenizer, save_model

NATS = 1e-3  # as for a word's surprisal beside minicons; a long text may differ by 1e-5 of its value
WINDOW, BOS = 32, 0
QUESTIONS = [
    ("The United States of", [" America", " Belgium", " the kitchen table"], 0),
    ("One, two, three, ", ["four, five", "four, nine", "seven"], 0),  # the space moves to the choice
    ("", ["The ferry was late.", "Late was ferry the.", "<|endoftext|>The ferry"], 0),
    ("She ordered a café au", [" lait", " 日本"], 1),
    (TEXTS[0], [" The road is still closed.", " Bananas are yellow."], 0),  # longer than the window
]
PROMPTS = [("One, two, three,", " four"), ("Monday\nTuesday\nWednesday\n", "Thursday"), (TEXTS[1], "\n")]
TASKS = {
    "choice": (
        [{"text": text, "choices": choices, "answer": answer} for text, choices, answer in QUESTIONS],
        {"output_type": "multiple_choice", "doc_to_choice": "choices", "target_delimiter": ""},
    ),
    "rolling": (
        [{"text": "", "answer": text} for text in (" ".join(TEXTS[:2]), "A short text.")],
        {"output_type": "loglikelihood_rolling"},
    ),
    "writing": (
        [{"text": text, "answer": answer} for text, answer in PROMPTS],
        {"output_type": "generate_until", "generation_kwargs": {"until": [",", "day\n"], "max_gen_toks": 8}},
    ),
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # it would report each load to a server
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name, (rows, settings) in TASKS.items():
        (file := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = {"data_files": {"test": str(file)}, "cache_dir": str(tmp_path / "cache")}
        data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        columns = {"doc_to_text": "text", "doc_to_target": "answer"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | data | columns | settings))
    return tmp_path


def evaluate(tasks, model, names=tuple(TASKS), **options):
    manager = TaskManager(include_path=tasks, include_defaults=False)
    return simple_evaluate(model, tasks=list(names), task_manager=manager, bootstrap_iters=0, **options)


def ask(lm, kind, arguments):
    return getattr(lm, kind)([Instance(kind, {}, each, place) for place, each in enumerate(arguments)])


def assert_same_scores(ours, theirs):
    np.testing.assert_allclose([score for score, _ in ours], [score for score, _ in theirs], atol=NATS)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]


@pytest.mark.hub
def test_gpt2_gets_the_scores_that_it_gets_through_transformers(from_hub, tasks):
    arguments = {"pretrained": from_hub("openai-community/gpt2"), "max_length": WINDOW}
    ours = evaluate(tasks, "headwise", model_args=arguments)
    theirs = evaluate(tasks, "hf", model_args=arguments, device="cpu", batch_size=1)

    def answers(results, task):
        return [each for sample in results["samples"][task] for [each] in sample["resps"]]

    for task in ("choice", "rolling"):
        gaps = np.abs(np.subtract(answers(ours, task), answers(theirs, task)))
        print(f"{task}: {len(gaps)} requests, largest difference {gaps.max():.1e} nats")
    assert {is_greedy for _, is_greedy in answers(theirs, "choice")} == {False, True}
    assert_same_scores(answers(ours, "choice"), answers(theirs, "choice"))
    np.testing.assert_allclose(answers(ours, "rolling"), answers(theirs, "rolling"), rtol=1e-5)
    assert answers(ours, "writing") == answers(theirs, "writing")
    assert answers(theirs, "writing")[0] == " four"
    for task in ("choice", "writing"):
        assert ours["results"][task] == theirs["results"][task]
    for name in ("word_perplexity,none", "byte_perplexity,none", "bits_per_byte,none"):
        assert ours["results"]["rolling"][name] == pytest.approx(theirs["results"]["rolling"][name], rel=1e-4)


def test_a_published_tokenizer_that_adds_a_bos_is_treated_as_in_transformers(tmp_path):
    folder = checkpoint_folder(tmp_path, "llama", bos_token_id=BOS, eos_token_id=BOS)
    special = {"bos_token": "<s>", "eos_token": "<s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=sentencepiece_tokenizer(), **special).save_pretrained(folder)
    ours, theirs = HeadwiseLM(folder, max_length=WINDOW), HFLM(str(folder), max_length=WINDOW, device="cpu")
    pairs = [("The rain", " fell"), ("", "The rain"), ("<s>The rain", " fell"), (TEXTS[0], " It fell.")]
    assert_same_scores(ask(ours, "loglikelihood", pairs), ask(theirs, "loglikelihood", pairs))
    texts = [(TEXTS[0],), ("The rain",)]
    rolling = [ask(lm, "loglikelihood_rolling", texts) for lm in (ours, theirs)]
    np.testing.assert_allclose(*rolling, rtol=1e-5)
    prompts = [(text, {"until": ["e "], "max_gen_toks": 12}) for text in ("The rain", "", TEXTS[0])]
    assert ask(ours, "generate_until", prompts) == ask(theirs, "generate_until", prompts)


def encode(text):
    return byte_level_tokenizer().encode(text).ids


_logits = jax.jit(lambda model, tokens: model(tokens).logits[0])


def next_log_probs(model, tokens):
    """After a BOS and `tokens`. Padding on the right keeps one shape."""
    row = np.pad([BOS, *tokens], (0, WINDOW - 1 - len(tokens)))
    return log_softmax(np.asarray(_logits(model, row[None]), np.float64)[len(tokens)])


def plain_score(model, tokens, count):
    tokens = tokens[-WINDOW:]
    steps = [(next_log_probs(model, tokens[:at]), tokens[at]) for at in range(len(tokens))[-count:]]
    return sum(row[token] for row, token in steps), all(row.argmax() == token for row, token in steps)


def plain_generation(model, tokens, count):
    tokens, new = tokens[-(WINDOW - count - 1) :], []
    while len(new) < count and (token := next_log_probs(model, tokens + new).argmax()) != BOS:
        new.append(int(token))
    return new


def saved_as_trained(model, folder):
    save_model(model, folder, tokenizer=Tokenizer(byte_level_tokenizer(), model.config, bos=BOS))
    return folder


@pytest.mark.parametrize("kind", ["own modules", "hybrid"])
def test_a_saved_model_has_a_bos_in_every_window_and_agrees_with_a_plain_loop(kind, tmp_path):
    ends = {"context": WINDOW, "bos_token": BOS, "eos_tokens": (BOS,)}
    if kind == "hybrid":
        model = variant("qwen3-5", **ends)
        folder = saved_as_trained(model, tmp_path / "model")
        lm = HeadwiseLM(load_model(folder), tokenizer=load_tokenizer(folder), batch_size=2)
    else:
        parts = {"attention": Own(own_ideas.ScaledAttention)}
        model = randomised(with_parts(variant("llama", **ends).config, parts))
        lm = HeadwiseLM(saved_as_trained(model, tmp_path / "model"), code=own_ideas.__file__, batch_size=2)

    pairs = [("The rain", " fell"), ("The rain", " fell all day"), ("", "Rain"), (TEXTS[0], " It fell.")]
    wanted = [plain_score(model, encode(a + b), len(encode(a + b)) - len(encode(a))) for a, b in pairs]
    assert_same_scores(ask(lm, "loglikelihood", pairs), wanted)

    greedy = plain_generation(model, start := encode("The rain"), 3)
    requests = [(None, [BOS, *start], each) for each in (greedy, [*greedy[:2], greedy[2] ^ 1])]
    assert [is_greedy for _, is_greedy in lm._loglikelihood_tokens(requests)] == [True, False]

    tokens = encode(TEXTS[0])
    starts = range(0, len(tokens), WINDOW)
    total = sum(plain_score(model, tokens[: at + WINDOW], len(tokens[at:][:WINDOW]))[0] for at in starts)
    assert ask(lm, "loglikelihood_rolling", [(TEXTS[0],), ("",)]) == pytest.approx([total, 0], rel=1e-5)

    prompts = ["The rain", "", TEXTS[0]]
    texts = [byte_level_tokenizer().decode(plain_generation(model, encode(each), 8)) for each in prompts]
    stop = texts[0][3:5]
    written = ask(lm, "generate_until", [(each, {"until": stop, "max_gen_toks": 8}) for each in prompts])
    assert written == [text.split(stop)[0] for text in texts]


def test_generation_ends_at_a_stop_and_prompts_of_other_lengths_compile_nothing(compilations):
    model = variant("llama", context=WINDOW, eos_tokens=())
    prompts = [encode(TEXTS[0])[:length] for length in range(2, 8)]
    whole = [plain_generation(model, prompt, 8) for prompt in prompts]
    stops = [whole[0][:2], whole[1][3:4]]

    def stopped(tokens):
        ends = (at for at in range(9) for stop in stops if tokens[:at][-len(stop) :] == stop)
        return tokens[: next(ends, 8)]

    options = {"batch_size": 1, "max_new_tokens": 8, "sampling": Sampling(), "seed": 0}
    new = generate_in_batches(model, [[BOS, *prompt] for prompt in prompts], stops=stops, **options)
    first = next(new)
    compilations.clear()
    assert [first, *new] == list(enumerate(map(stopped, whole)))
    assert compilations == []


def test_a_model_of_a_task_stops_at_one_of_its_words():
    model = variant("llama", context=WINDOW, eos_tokens=())
    words = numbered_words(model.config.vocab_size)
    lm = HeadwiseLM(model, tokenizer=Tokenizer(word_tokenizer(words), model.config, bos=BOS), bos="always")
    text = "".join(f" {words[token]}" for token in plain_generation(model, [5, 6], 6))
    stop = text.split()[3]
    (written,) = ask(lm, "generate_until", [("t5 t6", {"until": [stop, "\n"], "max_gen_toks": 6})])
    assert written.split() == text.split(stop)[0].split()


def test_sampling_follows_the_seed_and_repeats_differ(tiny_folder):
    def draws(seed, **options):
        request = ("The rain", {"max_gen_toks": 8, "temperature": 1.0} | options)
        return ask(HeadwiseLM(tiny_folder, seed=seed, batch_size=2), "generate_until", [request] * 4)

    assert draws(0) == draws(0) != draws(1)
    assert len(set(draws(0))) == 4
    assert draws(0, top_k=1) == draws(0, do_sample=False, top_p=0.9, num_beams=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 10**6}, "max_length must be 1 to"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"bos": "yes"}, "always"),
        ({"precision": "low"}, "precision"),
        ({"dtype": "bfloat16"}, "computes in float32"),
    ],
)
def test_a_wrong_option_is_refused(tiny_folder, options, message):
    with pytest.raises(HeadwiseError, match=message):
        HeadwiseLM(tiny_folder, **options)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("loglikelihood", ("", ""), "a continuation is empty"),
        ("loglikelihood", ("Rain", TEXTS[0]), "must add 1 to 32 tokens"),
        ("generate_until", ("Rain", {}), "max_gen_toks must be 1 to 31"),
        ("generate_until", ("Rain", {"max_gen_toks": 4, "num_beams": 4}), "cannot generate with num_beams"),
        ("generate_until", ("Rain", {"max_gen_toks": 4, "do_sample": True}), "needs a temperature"),
    ],
)
def test_a_request_that_cannot_be_answered_is_refused(tiny_folder, kind, arguments, message):
    with pytest.raises(HeadwiseError, match=message):
        ask(HeadwiseLM(tiny_folder, max_length=WINDOW), kind, [arguments])


def test_a_chat_template_is_refused(tiny_folder, tasks):
    with pytest.raises(HeadwiseError, match="no chat templates"):
        evaluate(tasks, HeadwiseLM(tiny_folder), ["choice"], apply_chat_template=True)


def test_the_command_prints_the_harness_table_with_its_headings(tiny_folder, tasks, monkeypatch, capsys):
    # Listing the harness's own tasks would take ten seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # the command sets it, and this restores it
    model = ["--model", "headwise", "--model_args", f"pretrained={tiny_folder}"]
    monkeypatch.setattr(sys, "argv", ["harness", *model, "--tasks", str(tasks / "choice.yaml")])
    main()
    printed = capsys.readouterr().out.replace(" ", "")
    assert "|Metric|" in printed
    assert "|acc_norm|" in printed


def test_it_imports_no_pytorch_and_without_the_extra_says_what_to_install():
    def imported_without(module):
        program = f"import sys; sys.modules['{module}'] = None; import headwise.experiments.harness"
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert imported_without("torch").returncode == 0
    assert "pip install '.[harness]'" in imported_without("lm_eval").stderr.splitlines()[-1]
