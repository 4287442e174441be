"""`headwise track`, and the function of that name."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from ...analyses import MEASURE_NAMES
from ...analyses.options import Lengths, TextOptions
from ...runs.commands import TEST, Option, Result, command, input_file
from ...runs.options import LoadingOptions, PathName, RunOptions

if TYPE_CHECKING:
    from ...inputs.minimal_pairs import MinimalPairSource

USUAL_MEASURES = "heads,routing"


@command(TEST)
def track(
    models: Annotated[
        PathName | Sequence[PathName],
        Option(
            "The folder of a training run; or checkpoints, such as EleutherAI/pythia-160m@step1000.",
            "RUN|MODEL@REV...",
            parsed_as=list[str],
        ),
    ],
    *,
    texts: TextOptions,
    measures: Annotated[
        str | Sequence[str | Callable[..., Any]],
        Option(
            f"What to measure beside the loss: {', '.join(MEASURE_NAMES)}, or functions from --code.", "LIST"
        ),
    ] = USUAL_MEASURES,
    lengths: Lengths = None,
    ablate_layer: Annotated[int, Option("The layer whose heads cooperation and redundancy remove.", "N")] = 0,
    minimal_pairs: Annotated[
        "MinimalPairSource",
        input_file(
            "Good and bad sentences for the measure minimal_pairs.", "the model's own, or packaged ones"
        ),
    ] = None,
    loading: LoadingOptions,
    run: RunOptions,
) -> Result:
    """Follow measures through training, from one checkpoint to the next.
    \f
    The table `track` has a row for each step, with the loss and each measure's numbers. The measures' own
    tables have `step` in front, and with `routing` a mixture also gets `saturation`.
    """
    from .analysis import analyse

    return analyse(models, loading, texts, run, measures, lengths, ablate_layer, minimal_pairs)
