"""Files to models and back."""

from .checkpoint import load_model, load_tokenizer
from .merging.model import FittedModel, fit_kv_heads
from .merging.pooling import with_kv_heads
from .saving import save_model
from .tokenizers.tokenizer import Tokenizer

__all__ = [
    "FittedModel",
    "Tokenizer",
    "fit_kv_heads",
    "load_model",
    "load_tokenizer",
    "save_model",
    "with_kv_heads",
]
