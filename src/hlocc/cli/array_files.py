"""Arguments from .npy and .npz files, and results to them.

The format cannot name bf16, the f8 types or the sub-byte ones. They are stored as opaque items of the right size, and
take their type from the parameter that they are read for.
"""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hlocc.cli.common import output_file
from hlocc.errors import ArgumentError, Error
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Module
from hlocc.reference import Value, nest


def read_arguments(module: Module, paths: Sequence[Path]) -> list[Value]:
    """The files' arrays, in order, are the leaves of the parameters."""
    arrays = [array for path in paths for array in _read(path)]
    parameters = module.entry.parameters
    shapes = [leaf for parameter in parameters for leaf in parameter.shape.leaves()]
    if len(arrays) != len(shapes):
        listed = ", ".join(f"{parameter.name}: {parameter.shape.without_layout()}" for parameter in parameters)
        raise ArgumentError(f"{module.name} takes {len(shapes)} arrays ({listed}), and the files hold {len(arrays)}")
    typed = (_with_type(array, shape.dtype.numpy) for array, shape in zip(arrays, shapes, strict=True))
    return [nest(parameter.shape, typed) for parameter in parameters]


def write_results(path: Path, arrays: Sequence[Array]) -> None:
    """A .npy file takes one array. Any other is a .npz of arr_0, arr_1 and so on."""
    stored = [array.view(f"V{array.itemsize}") if _is_nameless(array.dtype) else array for array in arrays]
    if path.suffix == ".npy" and len(stored) != 1:
        raise Error(f"{path} can hold one array, and the result has {len(stored)}", hint="write to a .npz file")
    with output_file(path) as file:
        if path.suffix == ".npy":
            np.save(file, stored[0])
        else:
            np.savez(file, *stored)


def _read(path: Path) -> list[Array]:
    try:
        content = np.load(path)
        if isinstance(content, np.ndarray):
            return [content]
        with content:
            return [np.asarray(content[name]) for name in content.files]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(f"cannot read {path}: it is not a whole .npy or .npz file of numbers") from None


def _is_nameless(dtype: np.dtype[np.generic]) -> bool:
    return dtype.type.__module__ != "numpy"


def _with_type(array: Array, dtype: np.dtype[np.generic]) -> Array:
    return array.view(dtype) if _is_nameless(dtype) and array.dtype == f"V{dtype.itemsize}" else array
