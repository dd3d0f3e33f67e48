"""Opens a dataset, preparing it on first use."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import tensorflow_datasets as tfds

from data_pipelines.boxes import BoxKind
from data_pipelines.datasets import builders, cache, packs, sources, splitting
from data_pipelines.datasets.dataset import Dataset, Split
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Annotations
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import SUPPORTED_FORMATS_HINT, read_annotations
from data_pipelines.images import drawing
from data_pipelines.records import StoredSplits
from data_pipelines.utils import files, paths

_LOGGER = logging.getLogger(__name__)

_SAMPLE_COUNT, _MAX_LISTED_PAIRS = 9, 20


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The options for reading a dataset. A config's `data` section can be passed instead."""

    person_classes: Sequence[str] = ()
    important_classes: Sequence[str] = ()
    box_kind: BoxKind | Literal["auto"] = "auto"
    group_pattern: str = ""
    split_seed: int = 0


class _Examples(Sequence[builders.Example]):
    """Joins a split's labels to their images, and holds the lease that prevents their eviction."""

    def __init__(self, examples: Any, reader: packs.PackReader, lease: cache.Lease) -> None:
        self._examples, self._reader, self._lease = examples, reader, lease

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> builders.Example:  # type: ignore[override]
        example = self._examples[range(len(self))[index]]
        if "pack" in example:
            pack, row = example.pop("pack").decode(), int(example.pop("row"))
            example["image"] = self._reader.read_image(pack, row)
        return example


def open_dataset(
    path: str,
    options: ReadOptions = ReadOptions(),
    *,
    quiet: bool = False,
    stored_splits: StoredSplits | None = None,
) -> Dataset:
    """Opens a dataset, and prepares it unless the cache has it.

    Args:
        path: "scenes", a dataset's directory, or its annotation file.
        options: How to read it. Those that do not apply to this data are ignored.
        quiet: Do not print the summary after preparing.
        stored_splits: A run's splits, which are restored if their digest matches the annotations.

    Returns:
        The dataset. Its files are not evicted while any of its splits is referenced.
    """
    source, notes, overrides = _create_source(path, options, stored_splits)
    label_set = cache.LabelSet(cache.get_root_directory(), source.key)
    with builders.suppress_tfds_output(), cache.translate_write_errors(label_set.root):
        with contextlib.suppress(FileNotFoundError):
            lease = cache.Lease(label_set.lock_file)
            if label_set.is_prepared() and label_set.samples_file.exists():
                return _open_prepared(path, options, source, label_set, lease, notes, overrides)
        with cache.acquire_write_lock(label_set.root):
            lease = label_set.create_and_lock()
            if not label_set.is_prepared():  # another process may have prepared it
                label_set.clear_contents()
                source.prepare_label_set(label_set)
            dataset = _open_prepared(path, options, source, label_set, lease, notes, overrides)
            if not label_set.samples_file.exists():
                _draw_samples(dataset)
                if not quiet:
                    _LOGGER.info(dataset.format_summary())
    return dataset


def find_unused_options(path: str, options: ReadOptions) -> dict[str, str]:
    """Returns each field of `options` that can have no effect on this data, with the reason.

    A field is listed whether or not it is set, but `box_kind` only if the data contradicts it. A
    reason is a clause, such as "the built-in scenes have no classes". No image is opened.
    """
    if path == "scenes":
        box_kind = sources.SyntheticSource.box_kind
        return _find_unused_by_layout("the built-in scenes", box_kind, options)
    annotations = _load_annotations(path, options)
    if annotations.box_kind:
        return _find_unused_by_layout(f"the annotations of {path}", annotations.box_kind, options)
    unused: dict[str, str] = {}
    if not annotations.has_classes:
        reason = f"{path} has no column `class`, so each of its rows is a person"
        unused |= {"person_classes": reason, "important_classes": reason}
    if all(entry.group for entry in annotations.entries):
        unused["group_pattern"] = f"{path} gives every image its group"
    if not splitting.get_unassigned_entries(annotations.entries):
        unused["split_seed"] = f"{path} gives every image its split"
    return unused


def _find_unused_by_layout(
    data_name: str, box_kind: BoxKind | None, options: ReadOptions
) -> dict[str, str]:
    unused = {
        "person_classes": f"{data_name} have no classes",
        "important_classes": f"{data_name} have no classes",
        "group_pattern": f"{data_name} come with their own splits and groups",
        "split_seed": f"{data_name} come with their own splits",
    }
    if options.box_kind not in ("auto", box_kind):
        unused["box_kind"] = f"{data_name} have {box_kind} boxes"
    return unused


def _load_annotations(path: str, options: ReadOptions) -> Annotations:
    if not path:
        raise UserError(f"No dataset was named.\n{SUPPORTED_FORMATS_HINT}")
    classes = ClassSelection(options.person_classes, options.important_classes)
    annotations = read_annotations(paths.parse_path(path), classes)
    if not annotations.entries:
        raise UserError(
            f"{path} annotates no image that exists; check that the export includes the images."
        )
    return annotations


def _create_source(
    path: str, options: ReadOptions, stored_splits: StoredSplits | None
) -> tuple[sources.Source, list[str], Mapping[str, str]]:
    """Reads the annotations and assigns the splits. Also returns notes and split overrides."""
    if path == "scenes":
        return sources.SyntheticSource(), [], {}
    annotations = _load_annotations(path, options)
    if annotations.box_kind:  # the papers' layouts bring their own splits
        return sources.AnnotatedImageSource(annotations), [], {}
    splitting.assign_groups(annotations.entries, options.group_pattern)
    if stored_splits and splitting.get_unassigned_entries(annotations.entries):
        restored = splitting.restore_splits(
            annotations.entries, options.split_seed, stored_splits.overrides
        )
        if sources.compute_digest(restored) == stored_splits.digest:
            annotations.entries = restored
            notes = ["The splits are those that the model was trained with."]
            return sources.AnnotatedImageSource(annotations), notes, stored_splits.overrides
    notes, overrides = splitting.assign_splits(annotations.entries, options.split_seed)
    return sources.AnnotatedImageSource(annotations), notes, overrides


def _open_prepared(
    path: str,
    options: ReadOptions,
    source: sources.Source,
    label_set: cache.LabelSet,
    lease: cache.Lease,
    split_notes: Sequence[str],
    split_overrides: Mapping[str, str],
) -> Dataset:
    builder = tfds.builder_from_directory(label_set.records_directory)
    has_images = "image" in builder.info.features
    decoders = {"image": tfds.decode.SkipDecoding()} if has_images else None
    data_sources = builder.as_data_source(decoders=decoders)
    reader = packs.PackReader(label_set.root)
    metadata = builder.info.metadata
    splits = {
        name: Split(
            _Examples(data_sources[name], reader, lease),
            labelled_indices=statistics["labelled"],
            names=statistics["names"],
            content_digests=statistics["contents"],
            person_count=statistics["people"],
            important_count=statistics["important"],
            max_person_count=statistics["most_people"],
            missing_counts=statistics["unknown"],
            as_stored=source.as_stored,
        )
        for name, statistics in metadata["splits"].items()
    }
    notes = list(split_notes)
    box_kind = source.box_kind or options.box_kind
    if box_kind == "auto":
        box_kind = metadata["box_kind"]
        notes.append(f"Their shapes look like {box_kind} boxes; if not, set config.data.box_kind.")
    repeated_pairs = metadata["repeated"]
    if repeated_pairs and not source.as_stored:
        raise UserError(
            f"{path} has the same image in two splits ({len(repeated_pairs)} times); remove one "
            "of each pair from the annotations:\n  "
            + "\n  ".join(repeated_pairs[:_MAX_LISTED_PAIRS])
        )
    if repeated_pairs:  # the papers' splits are not modified
        notes.append(
            f"Images that repeat one of another split, and were retained: {len(repeated_pairs)}"
        )
    if metadata["doubled"]:
        notes.append(
            "Important boxes that lie on another box, and count as two people: "
            f"{metadata['doubled']}"
        )
    retained_count = sum(split.person_count for split in splits.values())
    excluded_counts = source.count_excluded(retained_count)
    excluded_counts["images that have no important person"] += sum(
        len(split) - len(split.labelled_indices) for split in splits.values()
    )
    notes += [f"Left out {kind}: {count}" for kind, count in excluded_counts.items() if count > 0]
    return Dataset(
        path,
        box_kind,
        source.synthetic,
        source.digest,
        splits,
        label_set.samples_file,
        notes,
        excluded_counts,
        split_overrides,
    )


def _draw_samples(dataset: Dataset) -> None:
    split = max(dataset.splits.values(), key=lambda split: len(split.labelled_indices))
    indices = split.sample_evenly(_SAMPLE_COUNT) or range(min(_SAMPLE_COUNT, len(split)))
    grid = drawing.draw_sample_grid([split[index] for index in indices])
    with files.replace_atomically(dataset.samples_file) as path:
        grid.save(path, "PNG", compress_level=1)
        path.chmod(0o600)
