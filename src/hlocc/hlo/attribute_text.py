"""How each kind of attribute value is read from text and written back. Readers raise ValueError on bad text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hlocc.hlo.attributes import ConvolutionLabels, Padding, Range, WindowDimension
from hlocc.hlo.graph import Alias
from hlocc.hlo.scanner import STRING
from hlocc.hlo.shapes import Dims


class Codec(NamedTuple):
    read: Callable[[str], Any]
    write: Callable[[Any], str]
    expected: str  # completes "expected ..."


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, text):
        return match.groups("")
    raise ValueError(text)


def _entries(pattern: str, text: str) -> list[tuple[str, ...]]:
    """The groups of each entry of `{entry, entry}`, where spaces mean nothing."""
    text = "".join(text.split())
    _groups(rf"\{{(?:{pattern}(?:,|(?=\}})))*+\}}", text)
    return [match.groups("") for match in re.finditer(pattern, text[1:-1])]


def _read_int(text: str) -> int:
    value = int(text)
    if abs(value) >> 63:
        raise ValueError(text)
    return value


def _read_ints(text: str) -> Dims:
    inside = text[1:-1]
    if text[:1] + text[-1:] != "{}":
        raise ValueError(text)
    return tuple(map(_read_int, inside.split(","))) if inside.strip() else ()


def _braced(items: Iterable[object]) -> str:
    return f"{{{','.join(map(str, items))}}}"


def _read_bool(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _read_ranges(text: str) -> tuple[Range, ...]:
    entries = _entries(r"\[(-?\d+):(-?\d+)(?::(-?\d+))?\]", text)
    return tuple(Range(_read_int(start), _read_int(limit), _read_int(step or "1")) for start, limit, step in entries)


def _write_ranges(ranges: tuple[Range, ...]) -> str:
    parts = (f"[{start}:{limit}]" if step == 1 else f"[{start}:{limit}:{step}]" for start, limit, step in ranges)
    return f"{{{', '.join(parts)}}}"


def _read_padding(text: str) -> tuple[Padding, ...]:
    parts = (_groups(r"(-?\d+)_(-?\d+)(?:_(-?\d+))?", part) for part in text.split("x"))
    return tuple(Padding(*(_read_int(number or "0") for number in part)) for part in parts)


def _write_padding(padding: tuple[Padding, ...]) -> str:
    fields = 3 if any(dimension.interior for dimension in padding) else 2
    return "x".join("_".join(map(str, dimension[:fields])) for dimension in padding)


_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


def _read_window(text: str) -> tuple[WindowDimension, ...]:
    (inside,) = _groups(r"\{([^{}]*)\}", text)
    columns: dict[str, list[Any]] = {}
    for setting in re.sub(r" ?= ?", "=", " ".join(inside.split())).split():
        key, values = setting.split("=")
        if key not in _WINDOW_FIELDS or _WINDOW_FIELDS[key][0] in columns:
            raise ValueError(text)
        rows = [map(_read_int, value.split("_")) for value in values.split("x")]
        columns.update(zip(_WINDOW_FIELDS[key], map(list, zip(*rows, strict=True)), strict=True))
    if columns and "size" not in columns:
        raise ValueError(text)
    if "reversed" in columns:
        columns["reversed"] = list(map(bool, columns["reversed"]))
    return tuple(WindowDimension(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))


def _write_window(window: tuple[WindowDimension, ...]) -> str:
    defaults = WindowDimension._field_defaults
    settings = [
        f"{key}=" + "x".join("_".join(str(int(getattr(dimension, field))) for field in fields) for dimension in window)
        for key, fields in _WINDOW_FIELDS.items()
        if any(getattr(dimension, field) != defaults.get(field) for dimension in window for field in fields)
    ]
    return f"{{{' '.join(settings)}}}"


_LABEL_LETTERS = "bf", "io", "bf"


def _read_labels(text: str) -> ConvolutionLabels:
    fields: list[Any] = []
    parts = _groups(r"([bf\d]+)_([io\d]+)->([bf\d]+)", text)
    digits = "0123456789"[: len(parts[0]) - 2]
    for labels, letters in zip(parts, _LABEL_LETTERS, strict=True):
        if sorted(labels) != sorted(digits + letters):
            raise ValueError(text)
        fields += *map(labels.index, letters), tuple(map(labels.index, digits))
    return ConvolutionLabels(*fields)


def _write_labels(labels: ConvolutionLabels) -> str:
    parts = []
    for (first, second, spatial), letters in zip((labels[:3], labels[3:6], labels[6:]), _LABEL_LETTERS, strict=True):
        named = zip((first, second, *spatial), letters + "0123456789", strict=False)
        parts.append("".join(letter for _, letter in sorted(named)))
    return "{}_{}->{}".format(*parts)


_ESCAPES = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, other = match.groups()
    if other:
        return bytes([_ESCAPES.get(other[0], other[0])])
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def _read_string(text: str) -> str:
    """A string with C's escapes, or JSON as it stands. Bytes that are not UTF-8 become lone surrogates."""
    if text.startswith("{"):
        return text
    escaped = _groups(f"({STRING})", text)[0][1:-1].encode(errors="surrogateescape")
    data = re.sub(rb"(?s)\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))", _unescape, escaped)
    return data.decode(errors="surrogateescape")


def _write_string(value: str) -> str:
    data = re.sub(rb'["\\]', rb"\\\g<0>", value.encode(errors="surrogateescape"))
    return '"' + re.sub(rb"[^ -~]", lambda byte: b"\\%03o" % byte[0][0], data).decode() + '"'


_PATH = r"(\{[\d,]*\})"


def _read_aliasing(text: str) -> tuple[Alias, ...]:
    entries = _entries(rf"{_PATH}:\((\d+),{_PATH}(?:,(may|must)-alias)?\)", text)
    return tuple(
        Alias(_read_ints(out), _read_int(n), _read_ints(path), kind == "must") for out, n, path, kind in entries
    )


def _write_aliasing(aliases: tuple[Alias, ...]) -> str:
    entries = (
        f"{_braced(output)}: ({number}, {_braced(path)}{', must-alias' if must else ''})"
        for output, number, path, must in aliases
    )
    return f"{{{', '.join(entries)}}}"


def _read_pairs(text: str) -> tuple[Dims, ...]:
    return tuple(tuple(map(_read_int, pair)) for pair in _entries(r"\{(\d+),(\d+)\}", text))


CODECS = {
    "int": Codec(_read_int, str, "a 64-bit integer"),
    "float": Codec(float, repr, "a number"),
    "bool": Codec(_read_bool, lambda value: "true" if value else "false", "true or false"),
    "word": Codec(lambda text: _groups(r"(\w+)", text)[0], str, "a word"),
    "words": Codec(lambda text: tuple(word for (word,) in _entries(r"(\w+)", text)), _braced, "words in braces"),
    "text": Codec(str, str, "a value"),
    "string": Codec(_read_string, _write_string, "a quoted string"),
    "ints": Codec(_read_ints, _braced, "integers such as {0,1}"),
    "pairs": Codec(_read_pairs, lambda pairs: _braced(map(_braced, pairs)), "pairs such as {{0,1},{1,0}}"),
    "ranges": Codec(_read_ranges, _write_ranges, "ranges such as {[0:4], [0:8:2]}"),
    "padding": Codec(_read_padding, _write_padding, "low_high or low_high_interior for each dimension, as in 1_1x0_2"),
    "window": Codec(_read_window, _write_window, "a window such as {size=3x3 stride=2x2 pad=1_1x1_1}"),
    "labels": Codec(_read_labels, _write_labels, "labels such as b01f_01io->b01f"),
    "aliasing": Codec(_read_aliasing, _write_aliasing, "aliases such as { {0}: (1, {}) }"),
}
