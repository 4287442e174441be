"""What a reader sees: terms, the view in a notebook, figures, and the terminal."""

import html
import pickle
import re

import jax.numpy as jnp
import matplotlib
import pandas as pd
import pytest
from command_line import in_this_process
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from tiny import byte_level_tokenizer, random_model, sentencepiece_tokenizer

from headwise.experiments import Result, patch, surprisal
from headwise.experiments.report.glossary import TERMS, Glossary
from headwise.models import HeadwiseError
from headwise.models.decoder import check_tokens
from headwise.weights import Tokenizer

TEXTS = ["The <b>ferry</b> cost $5 or $6.", "Prices rose again.", "It rained."]


@pytest.fixture(scope="module")
def result(tiny_folder, tmp_path_factory):
    return surprisal(tiny_folder, TEXTS, out=tmp_path_factory.mktemp("shown") / "run")


def test_a_term_is_defined_once_with_the_terms_of_its_definition():
    glossary = Glossary()
    assert [term.name for term in glossary.new_in("The perplexity is 3 [2, 4].")] == [
        "perplexity",
        "[a, b]",
        "loss",
        "surprisal",
        "token",
    ]
    assert glossary.new_in("The loss of a token") == []
    assert [term.name for term in glossary.new_in("In org/R1-heads, a rabbit is ahead of 2 KV heads")] == [
        "KV head",
        "head",
    ]


def test_every_term_is_recognised_by_its_name():
    examples = {
        "[a, b]": "1 [0.5, 2]",
        "word boundary correction": "corrected for word boundaries",
    }
    assert [
        term.name for term in TERMS if term not in Glossary().new_in(examples.get(term.name, term.name))
    ] == []


def test_a_report_defines_the_terms_of_its_finding_before_the_first_section(result):
    page = (result.folder / "report.html").read_text("utf-8")
    defined = re.findall("<dfn>(.*?)</dfn>", page)
    assert len(defined) == len(set(defined))
    assert {"bit", "surprisal"} <= set(re.findall("<dfn>(.*?)</dfn>", page.partition("<h2>")[0]))


def test_a_notebook_shows_the_finding_the_table_and_the_figures_with_text_as_text(result):
    view = result._repr_html_()
    assert result.finding in html.unescape(re.sub("<[^>]*>", "", view))
    assert "surprisal (bits)</th>" in view
    assert view.count("data:image/png") == len(result.figures) == 1
    assert "&lt;b&gt;ferry" in view
    assert "<b>" not in view
    rules = re.search("<style>(.*)</style>", view, re.DOTALL)[1].strip().splitlines()
    assert all(rule.startswith(".headwise") for rule in rules)  # the notebook's own look is untouched


def test_figures_follow_the_users_rcparams_and_leave_them_as_they_were(result):
    style = {
        "axes.prop_cycle": matplotlib.rcsetup.cycler(color=["#123456"]),
        "font.size": 18,
        "axes.grid": True,
    }
    with matplotlib.rc_context(style):
        before = dict(matplotlib.rcParams)
        figure = result.draw()["surprisal"]
        assert dict(matplotlib.rcParams) == before
    axes = figure.axes[0]
    assert isinstance(figure, Figure)
    assert result.figures["surprisal"] is figure
    assert to_hex(axes.lines[0].get_color()) == "#123456"
    assert axes.xaxis.label.get_fontsize() == 18
    assert axes.get_xgridlines()[0].get_visible()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_changed_figure_stays_changed_and_a_result_can_be_pickled(result):
    result.figures["surprisal"].suptitle("Mine")
    assert pickle.loads(pickle.dumps(result)).figures["surprisal"].get_suptitle() == "Mine"


def test_a_wrong_figure_name_gets_the_right_ones(result):
    with pytest.raises(KeyError, match="no figure 'words'; this result has surprisal"):
        result.figures["words"]


def test_the_short_table_gives_its_units(result):
    bits = ["surprisal (bits)", "corrected for word boundaries (bits)"]
    assert list(result.table) == ["text", "position", "most surprising", *bits]


def test_the_terminal_breaks_long_headings_into_lines():
    table = pd.DataFrame({"layer": [0, 11], "loss added (bits per token)": ["0.5", "1.25"]})
    assert str(Result("A finding.", {}, ["A note."], {}, table=table)).splitlines() == [
        "A finding.",
        "",
        "       loss added",
        "       (bits per",
        "layer  token)",
        "-----  ----------",
        "0      0.5",
        "11     1.25",
        "",
        "Note: A note.",
    ]


def test_help_lists_commands_by_task_and_cuts_no_line_short(tmp_path):
    text = in_this_process("--help", cwd=tmp_path).stdout
    groups = dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE))
    names = {title: re.findall(r"^  ([a-z-]+) ", rows, re.MULTILINE) for title, rows in groups.items()}
    assert names["Score sentences"] == ["surprisal", "minimal-pairs", "garden-path"]
    assert "patch" in names["Look inside a model"]
    assert "study" in names["Test an architecture idea"]
    assert "..." not in "".join(groups.values())


@pytest.mark.parametrize(
    ("arguments", "option"),
    [(["surprisal", "model", "a.txt"], "--texts"), (["minimal-pairs", "model", "--texts", "a"], "--pairs")],
)
def test_a_file_in_the_wrong_place_gets_the_option_that_takes_it(arguments, option, tmp_path):
    refused = in_this_process(*arguments, cwd=tmp_path)
    assert refused.returncode == 2
    assert f"[{option} FILE]" in " ".join(refused.stderr.split())


def test_a_tokenizer_in_place_of_the_pairs_gets_its_keyword():
    model = random_model("llama")
    with pytest.raises(HeadwiseError, match="as tokenizer="):
        patch(model, Tokenizer(byte_level_tokenizer(), model.config))


def test_a_model_prints_as_a_short_summary():
    model = random_model("olmoe")
    assert repr(model) == str(model)
    assert repr(model).splitlines()[1:] == [
        "  layers: 2, of width 24",
        "  attention: 6 heads of size 4, 2 KV heads",
        "  feed-forward: top 3 of 12 experts of width 40",
        "  vocabulary: 320 tokens; context: 128 tokens",
    ]


@pytest.mark.parametrize(
    ("backend", "joined"),
    [(byte_level_tokenizer, "<s>the␣cat␣sat"), (sentencepiece_tokenizer, "<s>␣the␣cat␣sat")],
)
def test_token_labels_show_spaces(backend, joined):
    tokenizer = Tokenizer(backend(), random_model("llama").config)
    tokens = tokenizer.encode("the cat sat")
    assert len(tokenizer.labels(tokens)) == len(tokens)
    assert "".join(tokenizer.labels(jnp.array(tokens))) == joined


def test_token_labels_show_line_breaks_and_parts_of_characters():
    tokenizer = Tokenizer(byte_level_tokenizer(), random_model("llama").config)
    assert tokenizer.labels(tokenizer.encode("\n\té", bos=False)) == ["↵", "⇥", "<C3>", "<A9>"]
    assert "".join(tokenizer.labels(tokenizer.encode(" 日", bos=False))) == "␣<E6><97><A5>"


def test_a_single_id_can_be_decoded_and_text_in_place_of_ids_is_refused():
    model = random_model("llama")
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    assert tokenizer.decode(jnp.array(tokenizer.encode("a", bos=False)[0])) == "a"
    for call in (tokenizer.labels, tokenizer.decode, lambda text: check_tokens(text, model.config)):
        with pytest.raises(HeadwiseError, match="encode"):
            call("Hello")
