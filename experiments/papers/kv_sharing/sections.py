"""The sections of a study's report on what sharing KV heads costs."""

from ...report.section import Section
from ...report.wording import number
from ...runs.result import Tables
from ...studies import figures
from ...studies.measure_sections import means


def cache(tables: Tables) -> Section:
    arms = tables["arms"]
    ranks = arms.reindex(columns=["kv_rank"]).kv_rank
    table = arms[["arm"]].assign(
        **{
            "KV heads": arms.kv_heads.astype(str).where(
                ranks.isna(), ranks.map("a latent vector of {:.0f}".format)
            ),
            "KV cache (numbers per token)": arms.kv_cache.map("{:,}".format),
            "share of the baseline's": (arms.kv_cache / arms.kv_cache.iloc[0]).map("{:.0%}".format),
            "loss (bits per token)": means(tables, "loss"),
        }
    )
    return Section(
        "Loss against the KV cache",
        "A smaller cache makes generation cheaper. The intervals are each "
        "arm's own; the paired differences under Loss are more precise.",
        figures.cache(tables),
        "kv-cache",
        table.loc[figures.without_controls(arms).index],
    )


def controls(tables: Tables) -> Section:
    names = {
        "noise": "noise (share)",
        "loss": "its loss (bits per token)",
        "target_loss": "the arm's loss (bits per token)",
    }
    table = tables["controls"].groupby(["arm", "same_loss_as"], sort=False)[list(names)].mean().map(number)
    return Section(
        "Controls with the same loss",
        "A model may change because it is damaged, and not because of how. Each control is the baseline with "
        "as much noise in its key and value weights as gives it another arm's loss. What that arm does "
        "beyond its control is not explained by this damage. The noise is a share of each matrix's root "
        "mean square.",
        table=table.reset_index().rename(columns=names | {"arm": "control", "same_loss_as": "same loss as"}),
    )
