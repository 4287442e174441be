"""A prompt that is given in Python as token ids, or as a chat's messages."""

import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

from ...models.errors import HeadwiseError
from .decoding import check_characters


class ListedPrompt(str):
    """Until a tokenizer is at hand, it passes through the readers as its JSON."""

    ids: list[int] | None = None
    messages: list[dict[str, Any]] | None = None

    @classmethod
    def of(cls, value: Any, where: str) -> Self | None:
        """None if `value` is no list."""
        items = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(items, list | tuple):
            return None
        if len(items) == 1 and isinstance(items[0], list):  # a batch of one, as a call of the model takes
            items = items[0]
        if items and all(isinstance(each, Mapping) for each in items):
            prompt = cls(json.dumps(messages := list(map(dict, items)), ensure_ascii=False, default=repr))
            check_characters(prompt, where)
            prompt.messages = messages
            return prompt
        if not items or not all(isinstance(each, Integral) and not isinstance(each, bool) for each in items):
            raise HeadwiseError(
                f"{where}: a prompt is one text, a list of token ids or a list of messages, not {value!r:.60}"
            )
        prompt = cls(ids := list(map(int, items)))
        prompt.ids = ids
        return prompt
