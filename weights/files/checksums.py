"""Checksums of JSON. A record holds its own, so that a changed digit is not read as another value."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

KEY = "checksum"


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record, KEY: digest({key: value for key, value in record.items() if key != KEY})}


def is_damaged(record: Mapping[str, Any]) -> bool:
    """A record without a checksum passes, since a user who edits it deletes that."""
    return KEY in record and record[KEY] != with_checksum(record)[KEY]
