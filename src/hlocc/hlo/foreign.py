"""Turns programs in other formats into HLO text, by way of JAX, which is imported only then."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hlocc.errors import Error, MissingExtraError, ParseError, UnsupportedError

_MLIR_START = re.compile(r'(?:\s++|//[^\n]*+)*+(?:#\w++\s*+=|module\b|func\.func\b|"builtin\.module")')


class Format(NamedTuple):
    name: str
    load: Callable[[Any], Any]  # gives an XlaComputation


def _load_stablehlo(code: str | bytes) -> Any:
    from jaxlib import _jax

    return _jax.mlir.mlir_module_to_xla_computation(code)


def _load_export(data: bytes) -> Any:
    """The program takes the function's flattened arguments, less any that JAX dropped as unused."""
    from jax import export

    exported = export.deserialize(bytearray(data))
    if len(exported.platforms) > 1:
        raise UnsupportedError("this was exported for several platforms", hint='export it with platforms=["cpu"]')
    if not all(isinstance(size, int) for value in exported.in_avals for size in value.shape):
        raise UnsupportedError("this was exported with symbolic shapes", hint="export it with fixed shapes")
    return _load_stablehlo(exported.mlir_module_serialized)


def _load_proto(data: bytes) -> Any:
    """An HloModuleProto, or the HloProto that XLA's dumps wrap one in."""
    from jaxlib._hlo import XlaComputation

    # The first field of the wrapper is the module. That of the module is its name, which starts with no line break.
    if wrapper := re.match(rb"\n([\x80-\xff]{0,4}[\x00-\x7f])(?=\n)", data):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(wrapper[1]))
        data = data[wrapper.end() : wrapper.end() + length]
    return XlaComputation(data)


def binary_format(data: bytes) -> Format | None:
    """The format that `data` starts like, or None if it may be text."""
    if data.startswith(b"ML\xefR"):
        return Format("StableHLO bytecode", _load_stablehlo)
    if data.startswith(b"\n") and b"\x12" in data[:1024]:  # the tags of protobuf fields 1 and 2
        return Format("an HLO proto", _load_proto)
    if data[1:4] == b"\0\0\0":  # a flatbuffer's offset to its root
        return Format("a jax.export artefact", _load_export)
    return None


def text_format(text: str) -> Format | None:
    """The format that `text` is in, or None if it may be HLO."""
    return Format("StableHLO text", _load_stablehlo) if _MLIR_START.match(text) and "func.func" in text else None


def to_hlo_text(name: str, content: str | bytes, form: Format) -> str:
    try:
        return str(form.load(content).as_hlo_text(print_large_constants=True))
    except ImportError:
        raise MissingExtraError(f"{name} is {form.name}, and reading that", "jax") from None
    except Error:
        raise
    except Exception as error:  # JAX has no one type for bad input
        raise ParseError(f"{name} starts like {form.name}, but JAX cannot read it: {str(error)[:2000]}") from None
