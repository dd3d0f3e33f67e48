"""The papers' ablations: what each row changes, and the mAP that the paper gives it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from point_jax.config import PERSONRANK_CUES, POINT_CUES
from point_jax.experiments.methods import find_settings_unused_by


@dataclasses.dataclass(frozen=True)
class Row:
    """One row of a table.

    Attributes:
        label: Its name in the table.
        changes: The settings that it changes. All others stay as the config has them.
        paper_map: The paper's mAP for it, on MS and on NCAA.
    """

    label: str
    changes: Mapping[str, Any]
    paper_map: tuple[float | None, float | None] = (None, None)


@dataclasses.dataclass(frozen=True)
class Study:
    """One table.

    Attributes:
        method: "point" or "personrank".
        replaced_by: The setting whose custom module would make every row the same.
        note: A remark to print below the table.
    """

    title: str
    rows: Sequence[Row]
    method: str = "point"
    replaced_by: str | None = "model.own_relation"
    note: str = ""


_BASE = {"model.modules": 0, "model.event": "none"}
_BASE_ROW = Row("Base", _BASE, (89.2, 95.8))
_POINT_MAP, _PERSONRANK_MAP = (92.0, 97.3), (88.6, 74.1)
_MAP_BY_CUES = {  # Base's figures, then POINT's
    ("interior",): ((72.6, 89.1), (76.5, 90.3)),
    ("interior", "location"): ((79.5, 89.9), (85.6, 93.9)),
    POINT_CUES: (_BASE_ROW.paper_map, _POINT_MAP),
}
_MAP_BY_SUBMODULE_COUNT = {
    1: (90.7, 96.2),
    2: (91.4, 96.8),
    4: _POINT_MAP,
    8: (91.4, 96.8),
    16: (91.8, 97.0),
    32: (91.4, 96.6),
}
_MAP_BY_MODULE_COUNT = {1: (91.96, 97.28), 2: (91.97, 97.24), 4: (90.99, 97.29), 6: (90.90, 96.02)}

STUDIES = {
    "cues": Study(
        "POINT, Table 2: the cues, without and with the relation module",
        [
            Row(f"{model}: {' + '.join(cues)}", changes | {"model.cues": cues}, figures[column])
            for column, (model, changes) in enumerate([("Base", _BASE), ("POINT", {})])
            for cues, figures in _MAP_BY_CUES.items()
        ],
        replaced_by="model.own_features",
    ),
    "event": Study(
        "POINT, Table 3: how the event enters",
        [
            Row("no event", {"model.event": "none"}, (91.2, 96.0)),
            Row("as a link (Eq. 8)", {"model.event": "link"}, (91.3, 96.7)),
            Row("as a prior (Eq. 7)", {"model.event": "prior"}, _POINT_MAP),
        ],
    ),
    "attention": Study(
        "POINT, Table 4: the importance relation against plain attention",
        [
            Row("plain attention", {"model.softmax_over": "senders"}, (90.0, 95.8)),
            Row("importance relation (Eq. 4)", {"model.softmax_over": "receivers"}, _POINT_MAP),
        ],
    ),
    "submodules": Study(
        "POINT, Table 5: r, the number of relation submodules",
        [
            _BASE_ROW,
            *(
                Row(f"r = {r}", {"model.submodules": r}, _MAP_BY_SUBMODULE_COUNT[r])
                for r in _MAP_BY_SUBMODULE_COUNT
            ),
        ],
    ),
    "modules": Study(
        "POINT, Table 6: N_r, the number of stacked relation modules",
        [
            _BASE_ROW,
            *(
                Row(f"N_r = {n}", {"model.modules": n}, _MAP_BY_MODULE_COUNT[n])
                for n in _MAP_BY_MODULE_COUNT
            ),
        ],
        replaced_by=None,
    ),
    "pair": Study(
        "POINT, Table 7: the person-to-person function",
        [
            Row("scaled dot product", {"model.pair": "dot_product"}, (90.7, 96.2)),
            Row("additive (Eq. 5)", {"model.pair": "additive"}, _POINT_MAP),
        ],
    ),
    "relation": Study(
        "POINT against Base", [_BASE_ROW, Row("POINT", {}, _POINT_MAP)], replaced_by=None
    ),
    "personrank_cues": Study(
        "PersonRank, Table IV: each cue alone",
        [
            *(Row(cue, {"personrank.cues": (cue,)}) for cue in PERSONRANK_CUES),
            Row("all, fused", {"personrank.cues": PERSONRANK_CUES}, _PERSONRANK_MAP),
        ],
        "personrank",
        replaced_by=None,
        note="The paper's figures for single cues are not quoted.",
    ),
    "personrank_hyper_edges": Study(
        "PersonRank, Tables II and III: the hyper-edges",
        [
            Row("pairwise edges only", {"personrank.hyper_edges": False}, (87.5, 71.1)),
            Row("with hyper-edges", {"personrank.hyper_edges": True}, _PERSONRANK_MAP),
        ],
        "personrank",
        replaced_by=None,
    ),
    "personrank_alpha": Study(
        "PersonRank: α, the damping factor",
        [
            Row(f"α = {a}", {"personrank.alpha": a}, _PERSONRANK_MAP if a == 0.85 else (None, None))
            for a in (0.01, 0.25, 0.5, 0.85, 0.99)
        ],
        "personrank",
        replaced_by=None,
        note="Over all α, the paper's mAP spans 88.5 to 88.8 on MS, and 73.8 to 74.1 on NCAA.",
    ),
}


def select_studies(names: Sequence[str], config: ConfigDict) -> dict[str, Study]:
    """Returns the studies of these names, or all, after checking that they suit the config."""
    return {name: _validate_study(name, config) for name in (STUDIES if "all" in names else names)}


def find_settings_unused_in(studies: Iterable[Study]) -> dict[str, str]:
    """Returns the settings that can change no row of these studies, each with the reason."""
    studies = list(studies)
    rows = [row for study in studies for row in study.rows]
    always_set = [name for name in rows[0].changes if all(name in row.changes for row in rows)]
    methods = sorted({study.method for study in studies})
    return find_settings_unused_by(methods) | dict.fromkeys(always_set, "every row sets it")


def _validate_study(name: str, config: ConfigDict) -> Study:
    if name not in STUDIES:
        raise UserError(f"There is no study {name!r}; choose from all, {', '.join(STUDIES)}.")
    study = STUDIES[name]
    if study.replaced_by and config[study.replaced_by] is not None:
        raise UserError(
            f"The {name} study varies the part that config.{study.replaced_by} replaces."
        )
    if study.method == "point" and config.train.init_from:
        raise UserError(
            "config.train.init_from fixes the architecture, which a study varies; unset it."
        )
    if study.method == "point" and not config.model.modules:
        raise UserError("config.model.modules is 0, so every row would be Base; set it to 1.")
    return study
