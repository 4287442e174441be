from ....models.config import ModelConfig
from ...engine.units import Units
from ...engine.units import patch_site as patch_site


def unit_count(config: ModelConfig, units: Units) -> int:
    return units.count_in(config, units.layers_in(config))
