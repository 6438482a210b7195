"""The compile cache on disk. It only ever saves time: an entry that cannot be read or written is a miss."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from hlocc.files import PARTIAL_SUFFIX, whole_file
from hlocc.hlo.dtypes import DTYPES
from hlocc.hlo.shapes import Layout, Shape, tuple_shape
from hlocc.machine import Machine
from hlocc.options import Options
from hlocc.runtime.abi import Image, Signature

MAX_BYTES = 1 << 30
MAX_ENTRIES = 20_000  # each JAX operation outside jit is a program
_SUFFIX = ".hlocc"


def folder() -> Path:
    return Path(os.environ.get("HLOCC_CACHE_DIR") or _users_folder())


@functools.cache
def _users_folder() -> str:
    return platformdirs.user_cache_dir("hlocc")


def key(text: str, options: Options, machine: Machine) -> str:
    digest = hashlib.sha256(f"{_compiler_version()}\n{options}\n{machine}\n".encode())
    digest.update(text.encode(errors="surrogatepass"))
    return digest.hexdigest()


def get(key: str) -> Image | None:
    content = read(key)
    return None if content is None else _decode(content)


def put(key: str, image: Image) -> None:
    write(key, _encode(image))


def read(key: str) -> bytes | None:
    path = folder() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(4), file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    if len(content) > MAX_BYTES // 4:
        return
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with whole_file(folder() / (key + _SUFFIX), mode=0o600) as file:
            file.writelines([_checksum(key, content), content])
        # Looking at every entry takes as long as many small compiles, so small writes seldom do.
        if len(content) > MAX_BYTES // 2000 or zlib.crc32(key.encode()) % 512 == 0:
            evict()


def evict() -> None:
    """Remove the entries used longest ago until the rest fit the limits."""
    ours = _SUFFIX, PARTIAL_SUFFIX
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder()) if entry.name.endswith(ours)]
    entries.sort(key=lambda entry: entry[0].st_mtime_ns, reverse=True)
    total = 0
    for count, (status, path) in enumerate(entries, 1):
        total += status.st_size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            Path(path).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code that this process will run, so nobody else may have written them."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4, "little")


@functools.cache
def _compiler_version() -> str:
    """Changes with LLVM, and with any upgrade or edit of hlocc."""
    stamps = [(path, path.stat()) for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    sources = "".join(f"{path} {status.st_size} {status.st_mtime_ns}\n" for path, status in stamps)
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {hashlib.sha256(os.fsencode(sources)).hexdigest()}"


def _encode(image: Image) -> bytes:
    """A line of JSON, then the constants and the object files."""
    signature, blobs = image.signature, [image.constants, *image.objects]
    description = {field.name: getattr(image, field.name) for field in dataclasses.fields(image)}
    del description["constants"], description["objects"]
    description["lengths"] = [len(blob) for blob in blobs]
    description["signature"] = [
        signature.name,
        signature.parameter_names,
        [_encode_shape(shape) for shape in signature.parameters],
        _encode_shape(signature.result),
        list(signature.aliases.items()),
    ]
    return b"".join([json.dumps(description).encode(), b"\n", *blobs])


def _decode(content: bytes) -> Image:
    line_end = content.index(b"\n")
    description = {name: _tuples(value) for name, value in json.loads(content[:line_end]).items()}
    bounds = itertools.accumulate(description.pop("lengths"), initial=line_end + 1)
    constants, *objects = (content[start:end] for start, end in itertools.pairwise(bounds))
    name, names, parameters, result, aliases = description.pop("signature")
    signature = Signature(name, names, tuple(map(_decode_shape, parameters)), _decode_shape(result), dict(aliases))
    return Image(signature=signature, objects=tuple(objects), constants=constants, **description)


def _encode_shape(shape: Shape) -> list[Any]:
    if shape.is_tuple:
        return ["tuple", *map(_encode_shape, shape.elements)]
    return [shape.dtype.name, shape.dims, shape.layout, shape.dynamic]


def _decode_shape(encoded: tuple[Any, ...]) -> Shape:
    if encoded[0] == "tuple":
        return tuple_shape(map(_decode_shape, encoded[1:]))
    dtype, dims, layout, dynamic = encoded
    return Shape(DTYPES[dtype], dims, layout and Layout(*layout), dynamic=dynamic)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
