from ..analyses.catalogue import described as described
from ..analyses.catalogue import is_built_in as is_built_in
from ..analyses.catalogue import label as label
from ..analyses.catalogue import unit as unit


def bounds(name: str) -> tuple[float, float]:
    return described(name).bounds


def better_sign(name: str) -> int:
    return described(name).better


def title(name: str) -> str:
    return described(name).title
