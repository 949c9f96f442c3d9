"""What a prediction is, and what it costs: the link and the deviance of each kind of target."""

from torch_clr.families.built_in import Binary, Gamma, LogNormal, Multinomial, Normal, Poisson, Tweedie
from torch_clr.families.family import Family

__all__ = ["Binary", "Family", "Gamma", "LogNormal", "Multinomial", "Normal", "Poisson", "Tweedie"]

BUILT_IN = {kind.name: kind for kind in (Normal, LogNormal, Binary, Multinomial, Poisson, Gamma, Tweedie)}


def family_of(family: str | Family) -> Family:
    """Return the family that a name stands for, or the object itself. Anything else raises a ValueError."""
    if isinstance(family, Family):
        return family
    if not isinstance(family, str) or family not in BUILT_IN:
        raise ValueError(
            f"family must be one of {', '.join(map(repr, BUILT_IN))}, or an instance of clr.families.Family, "
            f"got {family!r:.80}"
        )
    return BUILT_IN[family]()
