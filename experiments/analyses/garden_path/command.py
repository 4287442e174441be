"""`headwise garden-path`, and the function of that name."""

from typing import Annotated

from ...runs.commands import SCORE, Option, Result, command, input_file
from ...runs.options import ModelOptions, PathName, RunOptions
from ..options import Bos, Numbers, PrefixSpace, StimulusOptions


@command(SCORE)
def garden_path(
    model: ModelOptions,
    stimuli: StimulusOptions,
    *,
    prefix_space: PrefixSpace = False,
    bos: Bos = True,
    ablate_layers: Annotated[
        Numbers | None,
        Option(
            "Remove the attention of these layers, one at a time, to see if the effect goes: such as 0,5,11 "
            "or all or none.",
            "LIST",
        ),
    ] = 0,
    human: Annotated[
        PathName | None,
        input_file(
            "A table of each item's effect on people, such as a slowdown in reading, to correlate with."
        ),
    ] = None,
    run: RunOptions,
) -> Result:
    """Measure how surprising misleading sentences are where their reading must change.

    Compares each garden-path sentence with its control at the critical word. Also runs SyntaxGym suites.
    \f
    `ablate_layers=None` also skips the ablations. The tables are `items`, `summary`, `costs`, `regions`,
    `words` and `curves`, and where they apply `ablation`, `fixation`, `contrasts`, `accuracy`,
    `judgements`, `human` and `human_items`.
    """
    from .analysis import analyse
    from .human import read_human
    from .pairs import Pairs

    pairs = Pairs(stimuli.read(model.model))
    people = None if human is None else read_human(human, pairs)
    subject, is_none = model.open(), str(ablate_layers).strip().lower() == "none"
    layers = [] if ablate_layers is None or is_none else subject.layers(ablate_layers)
    return analyse(subject, pairs, run, layers, prefix_space, bos, people)
