"""The words and figures of a comparison."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ...analyses.cooperation.figures import RATIO_LABEL, additive_band, site_panels
from ...analyses.redundancy.report import panel_title
from ...report import plots
from ...report.section import Section
from ...report.wording import TINY, holm_tests, intervals, listed, number
from ...runs.result import Result, Tables


def _short(names: Any) -> Any:
    """Returns the names without their publishers, unless that makes two the same."""
    short = names.str.replace(r"(?:^|(?<= ))[^ ]*/(?!model\b)", "", regex=True)
    return short if short.nunique() == names.nunique() else names


def table(tables: Tables) -> pd.DataFrame:
    rows = tables["claims"].drop_duplicates("claim")
    return rows[["claim", "verdict", "reason"]].assign(claim=rows.statement)


def finding(models: str, tables: Tables) -> str:
    verdicts = table(tables).verdict
    phrases = {
        "supported": "supported",
        "depends on the protocol": "dependent on the protocol",
        "not supported": "not supported",
    }
    counts = {phrase: (verdicts == name).sum() for name, phrase in phrases.items()}
    counts["not testable with these models"] = len(verdicts) - sum(counts.values())
    parts = [f"{count} {'is' if count == 1 else 'are'} {phrase}" for phrase, count in counts.items() if count]
    return f"Of {len(verdicts)} published claims about processing modes, tested on {models}, {listed(parts)}."


def notes(tables: Tables, *, packaged: bool) -> list[str]:
    models = tables["models"]
    remarks = [
        "Models differ in tokenizer, size, training data and instruction tuning as well as in architecture, "
        "so no difference here shows what the architecture causes, and a length in tokens is not the same "
        "text in each. “headwise study kv-sharing” and “headwise study experts” vary one thing at a time."
    ]
    if tiny := models[(models.parameters < TINY).fillna(False)].model.tolist():
        remarks.append(
            "Tiny, at under 10 million parameters, and so shown only as an illustration, which decides no "
            f"claim: {listed(tiny)}."
        )
    if packaged:
        remarks.append("The packaged texts and stimuli are model-written, and not normed on people.")
    return remarks


def sections(result: Result) -> list[Section]:
    tables, claims = result.tables, result["claims"]
    models = tables["models"].assign(parameters=lambda table: table.parameters.astype(float).map(number))
    parts = [
        Section(
            "The claims",
            "They are those of Ichikawa (2026) and its predecessor, as the abstracts state them; the "
            "measures are headwise's own. A protocol supports a claim if its criterion holds for every "
            "model that it can judge. A claim is supported if every protocol does, and not supported if "
            "none does. A tiny model, or two models of unlike size, only illustrate a claim. Each protocol "
            "has its lowest and highest figure over the models, with 95% intervals. Every model's figures "
            "follow below. A protocol's name says what is removed (each head, or runs of the attention "
            "output's channels), and then how the effect is scored (kl, the mean loss, or the last token's "
            "loss) or what replaces it (zero or the mean).",
            table=_claims(claims),
            prose=True,
        ),
        Section(
            "The models",
            "The ratio in an architecture's name is that of heads to KV heads. Each folder has that model's "
            "own tables and reports.",
            table=models[["architecture", "model", "parameters", "analyses", "folder"]],
        ),
    ]
    if "redundancy" in tables:
        text = (
            f"R in layer {tables['redundancy'].layer.min()}, with 95% intervals. Each column of panels "
            "measures the effect of a removal in another way."
        )
        parts.append(Section("Head redundancy", text, _redundancy(tables), "redundancy"))
    if "cooperation" in tables:
        text = (
            f"The damage of removing all heads of layer {tables['cooperation'].layer.min()}, over what "
            "their single effects predict, with 95% intervals. In the grey band their effects add; above it "
            "they stand in for each other, which is the paper's “cooperative”, and below it they need each "
            "other."
        )
        parts.append(Section("Cooperation", text, _cooperation(tables), "cooperation"))
    if "routing" in tables:
        text = (
            "How many experts a text uses as first choices, averaged over layers, beside two kinds of chance."
        )
        parts.append(Section("Routing", text, _routing(tables), "routing"))
    if "costs" in tables:
        rows = tables["differences"].query("measure == 'surprisal'")
        table = None
        if len(rows):
            pairs = {"models": _short(rows.model + " − " + rows.against)}
            table = pd.DataFrame(pairs | holm_tests(rows, "difference (bits)"))
        text = "The pooled cost at the critical region. Differences between models are paired by item."
        parts.append(Section("Reanalysis cost", text, _costs(tables), "costs", table))
    return parts + [_evidence(rows) for _, rows in claims[claims.protocol != ""].groupby("claim", sort=False)]


def _claims(claims: pd.DataFrame) -> pd.DataFrame:
    rows = claims.drop_duplicates("claim")
    return pd.DataFrame({"claim": rows.statement}).assign(
        verdict=rows.verdict.str.capitalize() + ":\n" + rows.reason,
        published=rows.published,
        measured=[_measured(claims[claims.claim == claim]) for claim in rows.claim],
    )


def _measured(rows: pd.DataFrame) -> str:
    """Returns a line for each measure, and under it one for each protocol."""
    rows = rows.dropna(subset="measured")
    is_illustration = (rows.illustration != "").all()
    lines = ["As an illustration only:"] if is_illustration and len(rows) else []
    rows = rows if is_illustration else rows[rows.illustration == ""]
    for measure, of_measure in rows.groupby("measure", sort=False):
        lines.append(str(measure))
        for protocol, of_protocol in of_measure.groupby("protocol", sort=False):
            ends = intervals(of_protocol.sort_values("measured").iloc[[0, -1]], "measured")
            lines.append(f"· {protocol}: {' to '.join(dict.fromkeys(ends))}")
    return "\n".join(lines)


def _evidence(rows: pd.DataFrame) -> Section:
    first, holds = rows.iloc[0], rows.holds.map({True: "yes", False: "no"}).fillna("")
    holds = holds.where(rows.illustration == "", (holds + " (illustration)").str.strip())
    table = rows[["protocol"]].assign(
        model=_short(rows.model),
        holds=holds,
        measure=rows.measure,
        measured=intervals(rows, "measured"),
        detail=rows.detail,
    )
    text = f"Published: {first.published}. Verdict: {first.verdict}; {first.reason}."
    if rows.measure.nunique() == 1:
        table, text = table.drop(columns="measure"), f"{text} Measured: {first.measure}, with 95% intervals."
    return Section(first.statement, text, table=table.sort_values("protocol", kind="stable"))


def model_styles(tables: Tables) -> dict[str, dict[str, Any]]:
    models = tables["models"].query("analyses != ''")
    rows = zip(models.model, _short(models.model), models.architecture, strict=True)
    return {
        name: plots.series_style(place) | {"label": f"{short[-32:]} ({architecture})"}
        for place, (name, short, architecture) in enumerate(rows)
    }


def _by_length(facets: plots.Facets, column: str, ylabel: str, tables: Tables) -> Figure:
    """Draws a line for each model in each panel."""
    (figure, cells), styles = facets, model_styles(tables)
    for axes, _, across, rows in cells:
        for name, line in rows.query("layer == layer.min()").groupby("model"):
            style = styles[str(name)] | {"alpha": 0.1, "markevery": 0.12, "markersize": 4}
            plots.interval_band(axes, line, "length", column, **style)
        plots.log_y([axes])
        plots.length_axis(axes, rows["length"])
        axes.set_ylabel(ylabel if across == cells[0][2] else "")
    plots.legend(figure, {style["label"]: style for style in styles.values()}, columns=3)
    return figure


def _redundancy(tables: Tables) -> Figure:
    facets = plots.facets(tables["redundancy"], "site", "effect", panel_title)
    return _by_length(facets, "score", "R (all units / one unit)", tables)


def _cooperation(tables: Tables) -> Figure:
    facets = site_panels(tables["cooperation"])
    for axes in facets[0].axes:
        additive_band(axes)
    return _by_length(facets, "ratio", RATIO_LABEL, tables)


def _routing(tables: Tables) -> Figure:
    rows, styles = tables["routing"].query("measure == 'active_top1'"), model_styles(tables)
    figure, (axes,) = plots.row(1)
    for name, of_model in rows.groupby("model"):
        mean, style = of_model.groupby("length")[["mean", "shuffled", "uniform"]].mean(), styles[str(name)]
        plots.against_nulls(axes, mean, markersize=3, **style)
    plots.length_axis(axes, rows["length"])
    axes.set_ylabel("experts used")
    plots.legend(
        figure, {styles[name]["label"]: styles[name] for name in rows.model.unique()} | plots.NULLS, columns=2
    )
    return figure


def _costs(tables: Tables) -> Figure:
    rows, styles = tables["costs"].query("type == 'all'"), model_styles(tables)
    figure, (axes,) = plots.row(1, height=0.6 + 0.3 * len(rows), width=7.5)
    for place, name in enumerate(rows.model):
        plots.interval_points(axes, [place], rows.iloc[[place]], "cost", across=True, **styles[name])
    plots.zero_line(axes, across=True)
    axes.set_yticks(range(len(rows)), [styles[name]["label"] for name in rows.model])
    axes.set(xlabel="cost (bits)", ylim=(len(rows) - 0.5, -0.5))
    return figure
