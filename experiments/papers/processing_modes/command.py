"""`headwise compare`, and the function of that name."""

import os
from collections.abc import Sequence
from typing import Annotated

from ....models.errors import HeadwiseError
from ...analyses.options import Bos, Layers, Lengths, PrefixSpace, StimulusOptions, TextOptions
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import LoadingOptions, PathName, RunOptions


def _show(result: Result) -> int:
    print(result)
    return int(any(result["models"].error))


@command(LOOK, show=_show)
def compare(
    models: Annotated[
        Sequence[PathName],
        Option(
            "Models on the Hugging Face hub, each perhaps with @revision, or folders.",
            "MODEL...",
            parsed_as=list[str],
        ),
    ],
    texts: TextOptions,
    stimuli: StimulusOptions,
    *,
    layers: Layers = 0,
    lengths: Lengths = None,
    prefix_space: PrefixSpace = False,
    bos: Bos = True,
    loading: LoadingOptions,
    run: RunOptions,
) -> Result:
    """Test nine published claims about heads and experts on several models.

    The claims are those of Ichikawa (2026). Runs redundancy, cooperation, routing and garden-path on each
    model, and gives a verdict on each claim.
    \f
    A model that fails is listed in the table `models`, and the others finish.
    """
    from .analysis import compare_models
    from .battery import Battery, read_inputs, spelled

    if isinstance(models, str | os.PathLike) or not (models := list(models)):
        raise HeadwiseError("give a list of one model or more")
    given, pairs = read_inputs(texts, stimuli)
    is_packaged = texts.texts is None or stimuli.stimuli is None
    lengths = None if lengths is None else spelled(lengths, "length")
    battery = Battery(given, pairs, is_packaged, spelled(layers, "layer"), lengths, prefix_space, bos)
    return compare_models(models, loading, battery, run)
