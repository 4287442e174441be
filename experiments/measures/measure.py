from ..analyses.measure import Material as Material
from ..analyses.measure import Measure as Measure
from ..analyses.measure import Reading as Reading
from ..analyses.readings import RENAMED as RENAMED
from ..analyses.readings import as_columns as as_columns
from ..analyses.readings import is_taken as is_taken
