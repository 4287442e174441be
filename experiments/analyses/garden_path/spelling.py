"""Tokenises the stimuli, and refuses a sentence that the model's context cannot hold."""

from ....models.errors import HeadwiseError
from ....weights.tokenizers.tokenizer import Tokenizer
from ...inputs import Texts
from ...inputs.stimuli import Stimuli
from ..words import Spelled


def spell(stimuli: Stimuli, tokenizer: Tokenizer, context: int, *, prefix_space: bool, bos: bool) -> Spelled:
    texts, rows = zip(*((each.text, each.row) for each in stimuli.sentences), strict=True)
    given, spans = Texts(stimuli.source, texts, rows, {}), [each.spans for each in stimuli.sentences]
    spelled = Spelled(given, tokenizer, prefix_space=prefix_space, bos=bos, spans=spans)
    for row, tokens in zip(rows, spelled.tokens, strict=True):
        if len(tokens) > (room := context - bos):
            raise HeadwiseError(
                f"{stimuli.source}, row {row}: the sentence has {len(tokens)} tokens, and the model's "
                f"context holds {room}; shorten it"
            )
    return spelled
