import pytest

from headwise.experiments.inputs.stimuli import read_human_effects, read_stimuli
from headwise.experiments.inputs.stimuli.human import HumanEffect
from headwise.models.errors import HeadwiseError


@pytest.fixture
def read(saved):
    return lambda content: read_human_effects(saved("h.csv", content)).rows


def column(*cells):
    return "item;effect\n" + "".join(f"{item};{cell}\n" for item, cell in enumerate(cells, 1))


def test_type_and_region_are_optional_and_missing_effects_are_left_out(read):
    assert read(column("NA", "-3.5", "")) == (HumanEffect("2", None, 0, -3.5),)
    assert read("Times\n\nItem,Type,Region,Effect\n4.0,NPZ,2,80\n") == (HumanEffect("4", "NPZ", 2, 80),)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["12,5", "1,234", "−7"], [12.5, 1.234, -7]),
        (["12.5", "1,234", "1e2"], [12.5, 1234, 100]),
        (["1.234,5", "1 234,5", "1.234"], [1234.5, 1234.5, 1234]),
        (["0,125"], [0.125]),
        (["1.234"], [1.234]),
    ],
)
def test_the_decimal_mark_is_the_one_that_fits_the_whole_column(read, cells, numbers):
    assert [row.effect for row in read(column(*cells))] == numbers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (column("7", "1,234"), "row 3: '1,234' could be 1.234 or 1234"),
        (column("1.5", "2,5"), "row 3: '2,5' has another decimal mark"),
        (column("1", "1e999"), "row 3: '1e999' is not a number"),
        ("item,effect\n1,5\n1,6\n", "row 3: item '1' repeats row 2"),
        ("item,region,effect\n1,3,5\n", "row 2: there is no region '3'"),
        ("item,rt\n1,5\n", "no column 'effect' among 'item', 'rt'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_row_and_cause(read, content, message):
    with pytest.raises(HeadwiseError, match=rf"^h\.csv\b.*{message}"):
        read(content)


def test_the_sap_effects_join_the_sap_pairs_at_three_regions(test_data):
    rows = read_human_effects(test_data / "sap" / "human_effects_by_item.csv").rows
    pairs = read_stimuli(test_data / "sap" / "items_ClassicGP.csv").pairs
    expected = [(pair.item, pair.type, region) for pair in pairs for region in range(3)]
    assert sorted((row.item, row.type, row.region) for row in rows) == sorted(expected)
