"""The supported checkpoint families, by `model_type`. An export takes the first that fits."""

from .deepseek import DEEPSEEK_V2, DEEPSEEK_V3
from .gemma import GEMMA2, GEMMA3
from .gpt2 import GPT2
from .gpt_neo import GPT_NEO
from .gpt_neox import GPT_NEOX
from .gpt_oss import GPT_OSS
from .granite import GRANITE_MOE
from .llama import LLAMA
from .mistral import MISTRAL, MIXTRAL
from .olmo import OLMO2, OLMO3, OLMOE
from .opt import OPT
from .phi import PHI3
from .qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from .smollm import SMOLLM3

_DENSE = (
    GPT2,
    GPT_NEOX,
    OPT,
    LLAMA,
    QWEN2,
    QWEN3,
    MISTRAL,
    OLMO2,
    OLMO3,
    GPT_NEO,
    PHI3,
    SMOLLM3,
    GEMMA2,
    GEMMA3,
)
_SPARSE = (OLMOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITE_MOE, DEEPSEEK_V2, DEEPSEEK_V3, GPT_OSS)
FAMILIES = {family.model_type: family for family in (*_DENSE, *_SPARSE)}
