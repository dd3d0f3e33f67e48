"""Queries the ranker registry for the methods that experiments can run."""

from collections.abc import Sequence

from point_jax.config import SETTINGS
from point_jax.rankers.base import RANKERS
from point_jax.rankers.rules import Rule

_TABLE_1_ORDER = (
    "most_center",
    "max_scale",
    "max_saliency",
    "max_confidence",
    "max_face",
    "max_pedestrian",
    "svr_person",
    "vip",
    "ramanathan",
    "personrank",
)


def list_baselines() -> list[str]:
    """Returns every rule and fitted method: those of the papers' table, and then any others."""
    from point_jax.rankers.fitted.base import FittedRanker  # late, as it imports JAX

    rankers = RANKERS.load_all()
    names = [name for name in rankers if issubclass(rankers[name], Rule | FittedRanker)]
    return list(dict.fromkeys([*_TABLE_1_ORDER, *names]))


def find_settings_unused_by(methods: Sequence[str]) -> dict[str, str]:
    """Returns the settings that none of `methods` reads, each with the reason."""
    prefixes = ["data", "eval"]
    for ranker_class in filter(None, map(RANKERS.find_class, methods)):
        prefixes += ranker_class.setting_prefixes
    reason = f"it is not a setting of {', '.join(methods) or 'a trained model'}"
    return {name: reason for name in SETTINGS if not name.startswith(tuple(prefixes))}
