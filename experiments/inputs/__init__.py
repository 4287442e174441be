"""The one reader of users' files. It imports no JAX, so that input is checked before a model loads."""

from .files import File, read_file
from .json_files import load_json
from .tables import Table, read_table
from .texts import Texts, read_texts

__all__ = ["File", "Table", "Texts", "load_json", "read_file", "read_table", "read_texts"]
