"""The options that several analyses take: their input files, and what to measure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from ..runs.commands import Option, input_file

if TYPE_CHECKING:
    from ..inputs import Texts
    from ..inputs.prompt_pairs import PairSource
    from ..inputs.stimuli import Stimuli
    from ..runs.options import PathName

Numbers = str | int | Iterable[int]
Names = str | Iterable[str]
FITTED_TOKENS, FITTED_REPEATS = 8192, 0.25

Layers = Annotated[
    Numbers, Option("The layers to measure, counted from 0: such as 0,5,11 or 0-3 or all.", "LIST")
]
LENGTHS_HELP = "The input lengths to measure at, in tokens: numbers or ranges, with commas between."
Lengths = Annotated[
    Numbers | None,
    Option(LENGTHS_HELP, "LIST", "1-32, as far as the texts reach"),
]
MaxLength = Annotated[int, Option("Cut each text to this many tokens.", "N")]
Bos = Annotated[bool, Option("Put the model's beginning-of-text token (BOS) in front of each text.")]
Chat = Annotated[
    bool,
    Option("Put each prompt or text in the model's chat template, as a user's message awaiting a reply."),
]
Window = Annotated[
    int | None,
    Option("The most tokens read at once; it slides over longer texts.", "N", "the model's context"),
]
PrefixSpace = Annotated[bool, Option("Put a space before each text's first word.")]
Sites = Annotated[
    Names,
    Option(
        "What to remove: head (attention heads), kv-group (the heads that share keys and values), channels "
        "(slices of the attention's output), all (those three), ffn (blocks of neurons) or expert.",
        "LIST",
    ),
]
Metric = Annotated[
    str | Callable[..., Any],
    Option(
        "How a run is scored: by the answer's logit minus the foil's; by its probability minus the foil's; "
        "by its log-probability, which is used if there is no foil; by the KL divergence from the clean "
        "run's prediction; or by a function of yours in --code.",
        "logit-diff|prob-diff|log-prob|kl|NAME",
    ),
]
Check = Annotated[int, Option("Check the N largest estimates, and N random others, by exact patches.", "N")]
Steps = Annotated[int, Option("With --method integrated: how many gradients to average.", "N")]
REPLACE_HELP = (
    "What takes a removed output's place: its mean over the texts, zero, or its value in another text."
)
KV_METHOD_HELP = (
    "How KV heads are merged: by a fit on text, or by averaging neighbours, which loses far more."
)
KvMethod = Annotated[str, Option(KV_METHOD_HELP, "fitted|mean")]
MaxTokens = Annotated[int, Option("Fit merged KV heads on at most this many tokens.", "N")]
Repeats = Annotated[
    float, Option("The share of those tokens that are random and come twice, which keeps copying.", "SHARE")
]


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How any input file is read."""

    sheet: Annotated[str | None, Option("The sheet of a workbook to read, by name or number.", "NAME")] = None
    encoding: Annotated[
        str | None, Option("The text file's encoding, such as cp1250 or mac-roman.", "NAME", "detected")
    ] = None


@dataclass(frozen=True)
class TextOptions(FileOptions):
    texts: Annotated[
        "PathName | Sequence[Any] | Texts | None",
        input_file(
            "Your texts: plain text with one on each line, CSV, TSV, xlsx, JSON Lines or Parquet.",
            "packaged, model-written texts",
        ),
    ] = None
    _: KW_ONLY
    column: Annotated[str | None, Option("The column that holds the texts.", "NAME")] = None

    def reading(self) -> dict[str, Any]:
        return {"column": self.column, "sheet": self.sheet, "encoding": self.encoding}


@dataclass(frozen=True, kw_only=True)
class DesignOptions(FileOptions):
    """Which sentences of a file of stimuli are compared, and where."""

    factors: Annotated[
        str | Sequence[str] | None,
        Option("For sentence pairs in a factorial design: the columns that hold the factors.", "LIST"),
    ] = None
    contrast: Annotated[
        str | None,
        Option(
            "For sentence pairs: compare the condition A with the condition B, as A minus B.", "[FACTOR=]A-B"
        ),
    ] = None
    region: Annotated[
        str | int | None,
        Option(
            "Where sentence pairs are compared: the column that holds the critical word's position, counted "
            "from 1; or in a SyntaxGym suite, the region's number or name.",
            "N|NAME",
        ),
    ] = None

    def design(self) -> dict[str, Any]:
        """Returns these options as the keywords of `read_stimuli`."""
        return {each.name: getattr(self, each.name) for each in fields(DesignOptions)}


@dataclass(frozen=True)
class StimulusOptions(DesignOptions):
    stimuli: Annotated[
        "PathName | Stimuli | None",
        input_file("Sentence pairs in a table, or a SyntaxGym suite.", "105 packaged, model-written pairs"),
    ] = None


def _column(content: str, usual: str) -> Option:
    return Option(f"In a file of pairs: the column with {content}.", "NAME", usual)


@dataclass(frozen=True)
class PairOptions(DesignOptions):
    pairs: Annotated[
        "PairSource",
        input_file(
            "Pairs of prompts: a table with the columns clean, corrupted, answer and foil (a wrong answer); "
            "or garden-path stimuli. The names indirect-object and garden-path give packaged ones."
        ),
    ] = None
    _: KW_ONLY
    clean: Annotated[str | None, _column("the prompts on which the model shows the behaviour", "clean")] = (
        None
    )
    corrupted: Annotated[str | None, _column("the altered prompts", "corrupted")] = None
    answer: Annotated[str | None, _column("what should follow a clean prompt", "answer")] = None
    foil: Annotated[str | None, _column("the wrong answers", "foil")] = None
    answer_ids: Annotated[bool | None, Option("Answers and foils are token ids.")] = None
    types: Annotated[
        Names | None, Option("Use only the pairs that have one of these names in the column type.", "LIST")
    ] = None
    answer_space: Annotated[bool, Option("Put a space before an answer that has none.")] = True
