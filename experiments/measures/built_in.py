from ..analyses.catalogue import MEASURES as MEASURES
from ..analyses.catalogue import chosen_measures as chosen_measures
