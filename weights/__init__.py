"""Files to models and back."""

from .checkpoint import load_model, load_tokenizer
from .pooling import with_kv_heads
from .saving import save_model
from .tokenizer import Tokenizer

__all__ = ["Tokenizer", "load_model", "load_tokenizer", "save_model", "with_kv_heads"]
