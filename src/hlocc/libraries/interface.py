"""What a built library exports, and the description that it carries. docs/libraries.md is the specification.

Libraries outlive the release that built them. Adding a key to the description is safe; any other change here needs a
new version, and a reader for the old one.
"""

from __future__ import annotations

import json
from enum import IntEnum
from typing import Any, NamedTuple

from hlocc.errors import UnsupportedError
from hlocc.hlo.dtypes import DTYPES
from hlocc.hlo.shapes import Layout, Shape, tuple_shape
from hlocc.runtime.abi import Signature
from hlocc.runtime.arrays import major_to_minor

VERSION = 1
SECTION = ".hlocc"  # holds the description, so that it can be read without running any of the library


class Status(IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    WRONG_PROCESSOR = 2
    STOPPED = 3


class Description(NamedTuple):
    name: str  # that the exported symbols start with
    signature: Signature
    triple: str
    cpu: str

    def encode(self) -> bytes:
        """As a C string of JSON."""
        signature = self.signature
        parameters = zip(signature.parameter_names, signature.parameters, strict=True)
        content = {
            "version": VERSION,
            "name": self.name,
            "module": signature.name,
            "triple": self.triple,
            "cpu": self.cpu,
            "parameters": [{"name": name, "shape": _encode_shape(shape)} for name, shape in parameters],
            "result": _encode_shape(signature.result),
            "aliases": [{"result": result, "argument": argument} for result, argument in signature.aliases.items()],
        }
        return json.dumps(content).encode() + b"\0"

    @classmethod
    def decode(cls, text: bytes) -> Description:
        """Damaged text raises ValueError, LookupError or TypeError."""
        content = json.loads(text)
        if content["version"] != VERSION:
            raise UnsupportedError(
                f"its interface has version {content['version']}, and this hlocc reads up to {VERSION}",
                hint="upgrade hlocc, or build the library again",
            )
        signature = Signature(
            name=content["module"],
            parameter_names=tuple(parameter["name"] for parameter in content["parameters"]),
            parameters=tuple(_decode_shape(parameter["shape"]) for parameter in content["parameters"]),
            result=_decode_shape(content["result"]),
            aliases={alias["result"]: alias["argument"] for alias in content["aliases"]},
        )
        return cls(str(content["name"]), signature, str(content["triple"]), str(content["cpu"]))


def _encode_shape(shape: Shape) -> object:
    if shape.is_tuple:
        return list(map(_encode_shape, shape.elements))
    return {"type": shape.dtype.name, "dims": shape.dims, "major_to_minor": major_to_minor(shape)}


def _decode_shape(encoded: Any) -> Shape:
    if isinstance(encoded, list):
        return tuple_shape(map(_decode_shape, encoded))
    order = encoded["major_to_minor"]
    layout = None if order == sorted(order) else Layout(tuple(reversed(order)))
    return Shape(DTYPES[encoded["type"]], tuple(encoded["dims"]), layout)
