"""Reads a state dict in `torch.save`'s zip format, without PyTorch and without running its code."""

import collections
import io
import pickle
import zipfile
from typing import Any

import numpy as np

from data_pipelines.errors import UserError
from point_jax.models.trunks.weights import StateDict

MAX_ARCHIVE_BYTES = 2**26
_STORAGE_DTYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "LongStorage": "<i8"}


def parse_torch_archive(content: bytes) -> StateDict:
    """Returns the arrays by name.

    Raises:
        UserError: `content` is not such a file. The message is a clause for the caller to complete.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_ARCHIVE_BYTES:
                raise UserError(f"it holds over {MAX_ARCHIVE_BYTES // 2**20} MiB")
            state = _TensorUnpickler(archive).load()
        return {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
    except UserError:
        raise
    except Exception:  # zipfile and pickle raise many types for corrupt files
        raise UserError("it is truncated, or is not a PyTorch state dict") from None


class _TensorUnpickler(pickle.Unpickler):
    """Resolves only the names that a state dict needs, and imports nothing."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._root = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._root}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _view_storage(*arguments[:4])
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise UserError(f"it refers to the code {module}.{name}, which was not run")

    def persistent_load(self, storage_id: Any) -> np.ndarray:
        _, dtype, key, *_ = storage_id
        return np.frombuffer(self._archive.read(f"{self._root}/data/{key}"), dtype)


def _view_storage(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    """Returns a tensor's view of `storage`. NumPy checks that it stays within the buffer."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [size * n for n in strides])
