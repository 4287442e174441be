"""What a model that was saved in an earlier format means today.

Formats 2 and 3 only added entries to `headwise.json`, so its config and weights are read as they are.
"""

from collections.abc import Mapping
from typing import Any

import tokenizers

from ..tokenizers.settings import added_bos
from ..tokenizers.special_tokens import is_turn_marker, special_ids
from .orbax_store import FORMAT, TOKENIZER_CHECKSUM


def migrate_bos(record: Mapping[str, Any], backend: tokenizers.Tokenizer) -> tuple[int | None, list[str]]:
    """Returns the config's BOS, with notes, if the model was trained with it and its tokenizer lacks it.

    From format 4 on, a trained model's tokenizer adds its BOS itself.
    """
    bos, special = record["config"].get("bos_token"), special_ids(backend)
    is_trained = record.get("dtype") == "float32"  # or converted; training saves no other type
    if record[FORMAT] > 3 or not is_trained or bos not in special:
        return None, []
    is_first = record["config"].get("eos_tokens") == [bos] == [min(special)]
    is_marker, is_fresh = is_turn_marker(backend, bos), is_first and backend.id_to_token(bos) == "<s>"
    # Release 0.1.0, which kept no checksum, took a given tokenizer's first special token, whatever it added.
    if (is_first and TOKENIZER_CHECKSUM not in record) or (
        added_bos(backend) is None and (is_fresh or is_marker)
    ):
        note = (
            "This model was saved with a chat marker as its BOS, and keeps it, since it may have been "
            "trained so. If it was only converted, convert it again."
        )
        return bos, [note] if is_marker else []
    return None, []
