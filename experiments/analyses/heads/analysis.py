"""What `headwise heads` does with an opened model, and the measure `heads`."""

from ....metrics.reading.head_scores import RepeatScores, random_runs
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...inputs import Texts, read_texts
from ...inputs.lists import Numbers
from ...report.section import Section
from ...report.wording import counted
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..corpus import TEXTS_FILE, copy_notes, cut_texts, own_samples, texts_input, texts_table
from ..measure import POSITIVE, SHARE, Arms, Label, Material, Measure, Reading
from ..openings import open_texts
from .measure import measure_heads
from .report import HeadsReport
from .viewer import choose_shown, viewer_data

TABLES = ("heads", "texts")


def analyse(
    subject: Subject, given: Texts, run: RunOptions, max_length: int, show: Numbers | None, bos: bool
) -> Result:
    config, opened = subject.config, open_texts(given, subject.tokenizer, bos)
    repeated, room = random_runs(config, run.seed).shape[1], min(max_length, config.context - bos)
    corpus = cut_texts(opened, room)
    tokens, longest = corpus.tokens, corpus.lengths[-1]
    if longest + bos < 2:
        raise HeadwiseError(
            f"{given.source}: without BOS, a text needs two tokens to have any choice of attention"
        )
    shown, notes = choose_shown(show, corpus, config)
    sequences, of_task = tokens, own_samples(subject.name, TEXTS_FILE)
    if of_task:  # a task's repeats may come after `max_length`
        whole = open_texts(read_texts(of_task), subject.tokenizer, bos).tokens
        sequences = [text[: config.context - bos] for text in whole]
    subject.require_memory(
        max(longest, 2 * repeated, *map(len, sequences)),
        rows=len(tokens) * config.layers * config.heads // 2,  # seven numbers each, and their copies
        distributions=False,
        advice="use a smaller model, fewer texts or a lower --max-length",
    )
    if cut := sum(count > room for count in corpus.counts):
        notes.append(f"{counted(cut, 'text')} had more than {room} tokens, and only the first {room} count.")
    notes += copy_notes(corpus)
    if single := sum(len(text) + bos < 2 for text in tokens):
        notes.append(f"Texts of one token, which can attend only to itself, and are left out: {single:,}.")

    options = {"max_length": room, "bos": bos}  # without `show`, so that one folder can show other texts
    inputs = texts_input(given, tokens, corpus.bos)
    with start_analysis("heads", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_heads(staged, corpus, sequences, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        viewer = viewer_data(staged, corpus, shown, given.texts, opened.encodings) if job.folder else None
        report = HeadsReport(repeated, "its task's sequences" if of_task else "the texts", viewer)
        return job.finish(report, subject.name, tables, notes + given.notes)


def _read(model: Decoder, material: Material) -> Reading:
    """The numbers are the score of the best head of each kind, the share of sinks, and the mean entropy."""
    sequences = material.sequences[: len(material.corpus.tokens), : model.config.context - 1].tolist()
    heads = measure_heads(model, material.corpus, sequences, seed=material.seed)["heads"]
    best = {f"best_{score}": heads[score].max() for score in (*RepeatScores._fields, "text_induction")}
    overall = {"sink_share": heads.sink.mean(), "attention_entropy": heads.entropy.mean()}
    return Reading(best | overall, {"heads": heads})


def _check(config: ModelConfig, material: Material) -> None:
    random_runs(config, material.seed)  # refuses a context or a vocabulary that is too small


_OF_ATTENTION = "share of attention"
_LABELS = {
    "best_induction": Label("best induction score", _OF_ATTENTION, SHARE, figure="induction"),
    "best_text_induction": Label("best induction score on held-out texts", _OF_ATTENTION, SHARE),
    "best_duplicate_token": Label("best duplicate-token score", _OF_ATTENTION, SHARE),
    "best_previous_token": Label("best previous-token score", _OF_ATTENTION, SHARE),
    "sink_share": Label("heads that are sinks", "share", SHARE),
    "attention_entropy": Label("entropy of attention", "bits", POSITIVE),
}


def _sections(arms: Arms) -> list[Section]:
    headings = {
        name: each.title if each.unit == _OF_ATTENTION else each.heading for name, each in _LABELS.items()
    }
    text = (
        "The best head's score of each kind, which is its attention to that token on random tokens that "
        "come twice, or on the repeats in held-out texts; the share of heads that give the first token over "
        "30% of their attention, and well over an equal share; and the mean entropy of attention."
    )
    return [
        Section("Kinds of head", text, table=arms.means(headings)),
        arms.between("best_induction", "Induction heads"),
    ]


MEASURE = Measure("heads", _read, _check, _LABELS, _sections)
