from .config import Experts as Experts
from .config import ModelConfig as ModelConfig
from .config import Rotary as Rotary
from .decoder import Decoder as Decoder
from .decoder import Output as Output
from .decoder import count_parameters as count_parameters
from .errors import HeadwiseError as HeadwiseError
from .sites import site_names as site_names
