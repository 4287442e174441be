"""The supported checkpoint families, by `model_type`. An export takes the first that fits."""

from .gpt2 import GPT2
from .gpt_neox import GPT_NEOX
from .granite import GRANITE_MOE
from .llama import LLAMA
from .mistral import MISTRAL, MIXTRAL
from .olmo import OLMO2, OLMOE
from .opt import OPT
from .qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE

_DENSE = (GPT2, GPT_NEOX, OPT, LLAMA, QWEN2, QWEN3, MISTRAL, OLMO2)
_SPARSE = (OLMOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITE_MOE)
FAMILIES = {family.model_type: family for family in (*_DENSE, *_SPARSE)}
