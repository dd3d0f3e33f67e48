"""Selects which of a labelling tool's classes are people, and which are important people."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import CROWD_BOXES, Annotations, Entry, Person

_MAX_LISTED_CLASSES = 100
_FACE_CLASS = re.compile(r"((human|person|people)[ _-]?)?(face|head)s?", re.I)
# Class 0 is "person" in the common detectors, and is the only class of a one-class dataset.
_BODY_CLASS = re.compile(
    r"0|(person|people|human|pedestrian|player|athlete|referee|goalkeeper|guest|student|speaker"
    r"|adult|boy|girl|personne|persona)s?|(wo)?m[ae]n|child(ren)?|(human[ _-]?)?bod(y|ies)",
    re.I,
)


@dataclasses.dataclass(frozen=True)
class ClassSelection:
    """The user's selection of classes.

    Attributes:
        people: The classes whose boxes are people.
        important: The classes whose boxes are important people. They need not be in `people`.
        needs_labels: Whether labels are needed. It is false for prediction, which uses only boxes.
    """

    people: Sequence[str] = ()
    important: Sequence[str] = ()
    needs_labels: bool = True

    def resolve_roles(
        self,
        source: Path,
        counts: Mapping[str, int],
        *,
        has_important_field: bool = False,
        column: str = "",
    ) -> dict[str, bool]:
        """Returns the classes that are people, and whether each is important.

        Args:
            source: The path that error messages name.
            counts: How many boxes each class has, including classes that have none.
            has_important_field: Whether each box has a field that marks it as important.
            column: The column that gives the classes, if `source` is a table.
        """
        used = collections.Counter({name: count for name, count in counts.items() if count})
        class_list = ", ".join(
            f"{name} ({count})" for name, count in used.most_common(_MAX_LISTED_CLASSES)
        )
        description = f"{source} has boxes of the classes {class_list or '(none)'}."
        if column:
            description = (
                f"{description[:-1]}, by its column `{column}`; rename that if it holds no classes."
            )
        people = {_normalize_class_name(name) for name in self.people}
        important = {_normalize_class_name(name) for name in self.important}
        known = {_normalize_class_name(name) for name in counts}
        selected = (*self.people, *self.important)
        if unknown := [name for name in selected if _normalize_class_name(name) not in known]:
            raise UserError(f"There is no class {unknown[0]!r}. {description}")
        others = {_normalize_class_name(name) for name in used} - important
        named_as_people = any(
            all(map(pattern.fullmatch, others)) for pattern in (_BODY_CLASS, _FACE_CLASS)
        )
        # A table is assumed to hold only people; an export of several classes needs a selection.
        all_are_people = named_as_people and (column or len(used) <= 1)
        if self.needs_labels and not (important or has_important_field):
            raise UserError(
                f"{description} Say which are people and which are important, with "
                "--config.data.person_classes=A,B --config.data.important_classes=C."
            )
        if not people and not all_are_people:
            flag = "--config.data.person_classes" if self.needs_labels else "--person_classes"
            raise UserError(f"{description} Say which are people, with {flag}=A,B.")
        return {
            name: _normalize_class_name(name) in important
            for name in used
            if not people or _normalize_class_name(name) in people | important
        }


def _normalize_class_name(name: str) -> str:
    """Normalizes the case and Unicode form of a class name."""
    return unicodedata.normalize("NFKC", name).casefold().strip(". ")


def add_people(
    annotations: Annotations, boxes: Iterable[tuple[Entry, str, Person]], roles: Mapping[str, bool]
) -> None:
    """Adds each box whose class is in `roles` to its entry, and counts the others as excluded."""
    for entry, name, person in boxes:
        if name not in roles:
            annotations.excluded_counts[f"boxes of the class {name}"] += 1
        elif person.is_crowd:
            annotations.excluded_counts[CROWD_BOXES] += 1
        else:
            entry.people.append(person._replace(important=person.important or roles[name]))
