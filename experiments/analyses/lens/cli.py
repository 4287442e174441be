"""The options of `headwise lens`."""

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK)
def lens(
    model: opt.Model,
    texts: opt.Texts = None,
    pairs: opt.Pairs = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    max_length: opt.MaxLength = 32,
    clean: opt.Clean = None,
    corrupted: opt.Corrupted = None,
    answer: opt.Answer = None,
    foil: opt.Foil = None,
    answer_ids: opt.AnswerIds = None,
    types: opt.Types = None,
    answer_space: opt.AnswerSpace = True,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """See what each layer would predict, and which parts write the prediction.

    This is the logit lens, with each head's, feed-forward network's and expert's direct contribution. With
    --texts the target is each next token, and with --pairs the answer after each clean prompt.
    """
