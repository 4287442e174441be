"""The supported checkpoint families, by `model_type`. An export takes the first that fits."""

from .deepseek import DEEPSEEK_V2, DEEPSEEK_V3
from .gemma import GEMMA2, GEMMA3
from .gemma4 import GEMMA4
from .gpt2 import GPT2
from .gpt_neo import GPT_NEO
from .gpt_neox import GPT_NEOX
from .gpt_oss import GPT_OSS
from .granite import GRANITE, GRANITE_MOE
from .granite_hybrid import GRANITE_HYBRID
from .lfm2 import LFM2
from .llama import LLAMA
from .mistral import MISTRAL, MIXTRAL
from .olmo import OLMO2, OLMO3, OLMOE
from .olmo_hybrid import OLMO_HYBRID
from .opt import OPT
from .phi import PHI3
from .qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from .qwen_hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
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
    GRANITE,
)
_SPARSE = (OLMOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITE_MOE, DEEPSEEK_V2, DEEPSEEK_V3, GPT_OSS)
_HYBRID = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, OLMO_HYBRID, GRANITE_HYBRID, LFM2)
FAMILIES = {family.model_type: family for family in (*_DENSE, *_SPARSE, GEMMA4, *_HYBRID)}
