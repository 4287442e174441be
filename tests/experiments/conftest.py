import pytest
from fake_trainer import no_report


@pytest.fixture
def unreported():
    """For tests of runs with a folder that never look at the report."""
    with no_report():
        yield
