import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headwise.experiments.inputs.stimuli import judge, read_human_effects, read_stimuli
from headwise.models.errors import HeadwiseError

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
TABLES = st.sampled_from(
    [
        "item;type;garden_path;control/1;t;a *b*;x *b*/2;t;*a*;*a* b",
        "item;condition;sentence;position_from_1/1;gp;a b;2/1;control;b;1",
        "item;f;type;sentence/1;gp;s;*a*/1;control;s;*a* b/1;gp;l;*a* c/1;control;l;*a* d",
        "item;type;region;effect/1;t;0;1,5/2;t;1;3",
    ]
)
WORDS = [*"* a1.,-²\x85\u2028", "0", "*a*", "gp", "control", "all", "item", "type", "condition", "sentence"]
CELLS = st.lists(st.sampled_from(WORDS), max_size=5).map("".join)
TOKENS = [*"()[]+-<>=&|.²٣", "1", "(1;%a%)", "(2;%b%)", "(*;%b%)", "(1;%b%)", "(1;%a%)>(1;%b%)", "(1;%"]
FORMULAS = st.lists(st.sampled_from(TOKENS), max_size=8).map("".join)
VALUES = st.sampled_from([None, True, 0, 2, 1.5, "", ",", "a", "a\nb", [], [None], {}, {"1": []}])


def result_or_one_line(read, path, **options):
    try:
        return read(path, **options)
    except HeadwiseError as error:
        [message] = str(error).splitlines()
    assert message.startswith(path.name)


def assert_sound(stimuli):
    words = [[each.text[start:end] for start, end in each.spans] for each in stimuli.sentences]
    assert len({(pair.item, pair.type) for pair in stimuli.pairs}) == len(stimuli.pairs) > 0
    for pair in stimuli.pairs:
        a, b = (
            [words[i][at] for at in stimuli.sentences[i].critical] for i in (pair.garden_path, pair.control)
        )
        assert a != [] != b
        assert a == b or any("critical words differ" in note for note in stimuli.notes)
        assert a == b or stimuli.layout == "SyntaxGym suite"
    assert all(each.correct is not None for each in judge(stimuli, [[1.0] * len(each) for each in words]))


def slots(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


@seeded
@given(
    TABLES,
    st.lists(st.tuples(st.integers(0, 19), CELLS), max_size=3),
    st.sampled_from([{}, {}, {"factors": "type"}, {"contrast": "control-gp"}, {"contrast": "type=s-l"}]),
)
def test_any_rows_give_a_result_or_a_refusal(saved, table, edits, options):
    rows = [row.split(";") for row in table.split("/")]
    for at, cell in edits:
        rows[at // 4 % len(rows)][at % 4] = cell
    path = saved("a.csv", "\n".join(map(";".join, rows)))
    result_or_one_line(read_human_effects, path)
    if stimuli := result_or_one_line(read_stimuli, path, **options):
        assert_sound(stimuli)


@seeded
@given(FORMULAS | st.just("(1;%a%)>(1;%b%)"), st.lists(st.tuples(st.integers(0, 99), VALUES), max_size=2))
def test_any_formula_or_damaged_suite_gives_a_result_or_a_refusal(saved, formula, edits):
    conditions = [
        {"condition_name": name, "regions": [{"region_number": 1, "content": "x"}]} for name in "ab"
    ]
    suite = {
        "meta": {"name": "s", "metric": "sum"},
        "predictions": [{"formula": formula}],
        "items": [{"item_number": 1, "conditions": conditions}],
    }
    places = list(slots(suite))
    for at, value in edits:
        node, key = places[at % len(places)]
        node[key] = value
    if stimuli := result_or_one_line(read_stimuli, saved("a.json", json.dumps(suite))):
        assert_sound(stimuli)
