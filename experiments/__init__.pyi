from .analyses.inspection import inspect_model as inspect_model
from .analyses.redundancy import redundancy as redundancy
from .result import Result as Result
