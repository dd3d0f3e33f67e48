"""The names that other tools, such as supervision's `CSVSink`, give to the CSV's columns."""

BOX_COLUMNS = ("x", "y", "width", "height")
_CORNER_COLUMNS = (("x_min", "y_min", "x_max", "y_max"), ("xmin", "ymin", "xmax", "ymax"))
_ALIASES = {
    "image": ("image_path", "file_path", "filepath", "image_name", "file_name", "filename"),
    "frame": ("frame_index", "frame_idx", "frame_number", "frame_id"),
}
# Id aliases apply only with corner columns, since other tables must keep their stored digests.
_ALIASES_WITH_CORNERS = _ALIASES | {"id": ("tracker_id", "track_id")}


def has_corners(header: list[str]) -> bool:
    """Returns whether `rename_columns` maps the right and bottom edges to `width` and `height`."""
    return bool(_find_corners(header))


def rename_columns(header: list[str]) -> list[str]:
    """Returns `header`, with each alias replaced by its standard name unless that is present."""
    new_names = {}
    if corners := _find_corners(header):
        # Beside corners, `width` and `height` may be the box's or the image's.
        new_names = dict.fromkeys(BOX_COLUMNS, "") | dict(zip(corners, BOX_COLUMNS, strict=True))
    for name, aliases in (_ALIASES_WITH_CORNERS if corners else _ALIASES).items():
        present_alias = next((alias for alias in (name, *aliases) if alias in header), name)
        new_names[present_alias] = name
    return [new_names.get(name, name) for name in header]


def _find_corners(header: list[str]) -> tuple[str, ...]:
    if set(BOX_COLUMNS) <= set(header):
        return ()
    return next((names for names in _CORNER_COLUMNS if set(names) <= set(header)), ())
