"""Options that several commands take. Each is defined once, so that it means the same in all."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def input_file(description: str, default: str | bool = True) -> Any:
    """Declares an option that names a file. Typer does not check it: the reader's refusals are shorter."""
    return Option(metavar="FILE", readable=False, help=description, show_default=default)


def _column(content: str, usual: str) -> Any:
    return Option(metavar="NAME", help=f"In a file of pairs: the column with {content}.", show_default=usual)


Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A model on the Hugging Face hub, such as openai-community/gpt2, or a folder."
    ),
]
Revision = Annotated[str | None, Option(metavar="REV", help="The model's branch, tag or commit on the hub.")]
Texts = Annotated[
    Path | None,
    input_file(
        "Your texts: plain text with one on each line, CSV, TSV, xlsx, JSON Lines or Parquet.",
        "64 packaged, model-written texts",
    ),
]
Column = Annotated[str | None, Option(metavar="NAME", help="The column that holds the texts.")]
Sheet = Annotated[
    str | None, Option(metavar="NAME", help="The sheet of a workbook to read, by name or number.")
]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The text file's encoding, such as cp1250 or mac-roman.", show_default="detected"
    ),
]
Lengths = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="The input lengths to measure at, in tokens, such as 1-8,16.",
        show_default="1-32, as far as the texts reach",
    ),
]
Bos = Annotated[bool, Option(help="Put the model's beginning-of-text token (BOS) in front of each text.")]
BosToken = Annotated[
    str | None,
    Option(metavar="TOKEN", help="Use this token as BOS, by its spelling or id.", show_default="the model's"),
]
Literal = Annotated[
    bool,
    Option("--literal", help="Spell out special tokens in a text, such as <|endoftext|>, as characters."),
]
Tokenizer = Annotated[
    str | None, Option(metavar="MODEL", help="Use the tokenizer of this model, or in this folder.")
]
_SEED = "The random seed, for intervals, controls, first weights and the order of data."
Seed = Annotated[int, Option(metavar="N", help=_SEED)]
Precision = Annotated[
    str,
    Option(
        metavar="highest|high|default",
        help="The precision of matrix products. The lower two are faster on a GPU or TPU, but their rounding "
        "can hide small effects.",
    ),
]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The folder for the tables and the report. An interrupted run resumes there.",
        show_default="under runs/",
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Start afresh, removing what headwise wrote to that folder.")
]
PrefixSpace = Annotated[bool, Option("--prefix-space", help="Put a space before each text's first word.")]
Stimuli = Annotated[
    Path | None,
    input_file("Sentence pairs in a table, or a SyntaxGym suite.", "105 packaged, model-written pairs"),
]
Factors = Annotated[
    str | None,
    Option(
        metavar="LIST", help="For sentence pairs in a factorial design: the columns that hold the factors."
    ),
]
Contrast = Annotated[
    str | None,
    Option(
        metavar="[FACTOR=]A-B",
        help="For sentence pairs: compare the condition A with the condition B, as A minus B.",
    ),
]
Region = Annotated[
    str | None,
    Option(
        metavar="N|NAME",
        help="Where sentence pairs are compared: the column that holds the critical word's position, "
        "counted from 1; or in a SyntaxGym suite, the region's number or name.",
    ),
]
ConfigSeed = Annotated[int | None, Option(metavar="N", help=_SEED, show_default="the config's, or 0")]
Mesh = Annotated[
    str | None,
    Option(
        metavar="data=N,model=M",
        help="Share the texts among N devices, and split the weights over M.",
        show_default="all devices",
    ),
]
Layers = Annotated[
    str, Option(metavar="LIST", help="The layers to measure, counted from 0: such as 0,5,11 or 0-3 or all.")
]
Sites = Annotated[
    str,
    Option(
        metavar="LIST",
        help="What to remove: head (attention heads), kv-group (the heads that share keys and values), "
        "channels (slices of the attention's output), all (those three), ffn (blocks of neurons) or expert.",
    ),
]
REPLACE_HELP = (
    "What takes a removed output's place: its mean over the texts, zero, or its value in another text."
)
MaxLength = Annotated[int, Option(metavar="N", help="Cut each text to this many tokens.")]
Code = Annotated[
    Path | None,
    input_file(
        "Run this Python file, which defines the functions and classes that the config or model names."
    ),
]
TensorBoard = Annotated[
    Path | None, Option(metavar="DIR", help="Also write the learning curves there, for TensorBoard.")
]
KvHeads = Annotated[
    int | None, Option(metavar="N", help="The number of key-value (KV) heads that a layer is to have.")
]
KvMethod = Annotated[
    str,
    Option(
        metavar="mean|fitted",
        help="How KV heads are merged: by averaging neighbours, or by a fit on text, which loses far less.",
    ),
]
MaxTokens = Annotated[
    int, Option(metavar="N", help="With --kv-method fitted: fit on at most this many tokens.")
]
Pairs = Annotated[
    Path | None,
    input_file(
        "Pairs of prompts: a table with the columns clean, corrupted, answer and foil (a wrong answer); or "
        "garden-path stimuli. The names indirect-object and garden-path give packaged ones.",
        False,
    ),
]
Types = Annotated[
    str | None,
    Option(metavar="LIST", help="Use only the pairs that have one of these names in the column type."),
]
AnswerSpace = Annotated[bool, Option(help="Put a space before an answer that has none.")]
Clean = Annotated[str | None, _column("the prompts on which the model shows the behaviour", "clean")]
Corrupted = Annotated[str | None, _column("the altered prompts", "corrupted")]
Answer = Annotated[str | None, _column("what should follow a clean prompt", "answer")]
Foil = Annotated[str | None, _column("the wrong answers", "foil")]
AnswerIds = Annotated[
    bool | None,
    Option("--answer-ids/--no-answer-ids", help="Answers and foils are token ids.", show_default=False),
]
