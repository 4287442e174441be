import io

import openpyxl
import pytest

from headwise.experiments.inputs import read_texts
from headwise.models.errors import HeadwiseError


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def refusal(saved):
    """The message with which a file is refused, checked to be one line that starts with its name."""

    def refuse(name, content, **options):
        with pytest.raises(HeadwiseError) as caught:
            read_texts(saved(name, content), **options)
        [message] = str(caught.value).splitlines()
        assert message.startswith(name)
        return message

    return refuse


@pytest.fixture(scope="session")
def xlsx():
    """The bytes of a workbook, from the rows of each sheet."""

    def build(*sheets, hidden=()):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for index, rows in enumerate(sheets):
            sheet = book.create_sheet(f"Sheet{index + 1}")
            sheet.sheet_state = "hidden" if index in hidden else "visible"
            for row in rows:
                sheet.append(row)
        book.save(stream := io.BytesIO())
        return stream.getvalue()

    return build
