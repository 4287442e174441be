from .analyses.conversion import convert as convert
from .analyses.inspection import inspect_model as inspect_model
from .analyses.redundancy import redundancy as redundancy
from .analyses.routing import routing as routing
from .result import Result as Result
