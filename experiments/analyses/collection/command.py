"""`headwise collect`, and the function of that name."""

from dataclasses import replace
from numbers import Integral
from typing import Annotated, Any

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command, input_file
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Chat, Names, Numbers, TextOptions, Window


@command(LOOK)
def collect(
    model: ModelOptions,
    texts: TextOptions,
    *,
    sites: Annotated[
        Names | None,
        Option(
            "The intermediates to store, such as 6.residual_post,6.ffn_hidden. Without a layer, a name "
            "stands for every layer.",
            "LIST",
            "the residual stream after the middle layer",
        ),
    ] = None,
    units: Annotated[
        Numbers | None,
        Option("Show the top examples of these neurons, channels or heads.", "LIST", "those that vary most"),
    ] = None,
    along: Annotated[
        Any, input_file("Show the top examples of the direction in this .npy file, or of each of its rows.")
    ] = None,
    top: Annotated[int, Option("How many examples to show of each.", "N")] = 10,
    window: Window = None,
    chat: Chat = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Store activations over a corpus, and see which tokens a unit or a direction responds to.

    Writes an array for each site, with a row for each token. Run it again with other --units or --along:
    the stored arrays are used, and the model is not run.
    \f
    It always has a run folder, in which `numpy.load(result.folder / "6.residual_post.npy", mmap_mode="r")`
    opens an array. `along` may be an array. The tables are `sites`, `units`, `examples` and `texts`.
    """
    import jax
    import numpy as np

    from ....metrics.reading.activations import site_shapes
    from ....metrics.reading.surprisal import check_window
    from ...report.wording import counted
    from ...runs.stages import start_analysis
    from ..corpus import load_texts, texts_input, texts_table
    from .corpus import TokenRows
    from .measure import chosen_features, describe_arrays
    from .store import file_name, store_sites

    if not isinstance(top, Integral) or not 1 <= top <= 100:
        raise HeadwiseError(f"--top must be a whole number from 1 to 100, not {top!r:.40}")
    if jax.process_count() > 1:
        raise HeadwiseError("collect writes its arrays from one process; run it without --distributed")
    given, subject = load_texts(texts, model.model), model.open()
    config, tokenizer = subject.config, subject.tokenizer
    sites = f"{(config.layers - 1) // 2}.residual_post" if sites is None else sites
    names = [
        str(each).strip() for each in (str(sites).split(",") if isinstance(sites, str | Integral) else sites)
    ]
    shapes, window = site_shapes(config, names or [""]), check_window(window, config.context, bos)
    features = chosen_features(shapes, units, along)
    corpus = TokenRows.of(given, tokenizer, bos=bos, chat=chat)
    counts, notes = np.diff(corpus.starts), corpus.notes
    longest, token_bytes = (
        int(min(counts.max(), window)),
        4 * sum(int(np.prod(each)) for each in shapes.values()),
    )
    subject.require_memory(
        longest,
        rows=len(counts),
        distributions=False,
        more=3 * token_bytes * max(longest, 1024),
        shorter="use a shorter --window, or fewer sites",
    )
    if long := int((counts > window).sum()):
        notes.append(
            f"The window holds {window:,} tokens, and slides by half of that over "
            f"{counted(long, 'longer text')}."
        )

    options = {"sites": ",".join(shapes), "window": window, "bos": bos}
    inputs, run = texts_input(given, corpus.digest, None), replace(run, out=run.out or True)
    with start_analysis(
        "collect", subject, run, options, inputs, ["tokens", "sites", "units", "examples", "texts"]
    ) as staged:
        folder = staged.job.storage()
        for site in shapes:
            folder.reserve(file_name(site))
        store_sites(staged, corpus, shapes, window)
        if not folder.is_intact("tokens.csv"):
            with folder.create("tokens.csv") as stream:
                corpus.write_table(stream, tokenizer)
        tables, report = describe_arrays(folder.path, shapes, corpus, features, tokenizer, top)
        return staged.finish(
            report, tables | {"texts": texts_table(given, counts.tolist())}, notes + given.notes
        )
