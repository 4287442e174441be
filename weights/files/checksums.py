"""A JSON record's checksum of itself, so that a changed digit is not read as another value."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

KEY = "checksum"


def _checksum(record: Mapping[str, Any]) -> str:
    content = {key: value for key, value in record.items() if key != KEY}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record, KEY: _checksum(record)}


def is_damaged(record: Mapping[str, Any]) -> bool:
    """A record without a checksum passes, since a user who edits it deletes that."""
    return KEY in record and record[KEY] != _checksum(record)
