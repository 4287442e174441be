"""The supported checkpoint families, by `model_type`."""

from .gpt2 import GPT2
from .gpt_neox import GPT_NEOX
from .llama import LLAMA

FAMILIES = {family.model_type: family for family in (GPT2, GPT_NEOX, LLAMA)}
