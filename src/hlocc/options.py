"""Every option, once. Keywords, command-line flags and HLOCC_FLAGS all read this table."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from hlocc.errors import OptionError

MAX_THREADS = 1024


class Kind(NamedTuple):
    """The values that an option takes."""

    metavar: str
    expected: str
    read: Callable[[str], object]  # from the text of any value to the value, or to None if it is bad


def _one_of(*choices: object) -> Kind:
    spellings = {str(choice): choice for choice in choices}
    return Kind("|".join(spellings), " or ".join(spellings), spellings.get)


def _matching(metavar: str, expected: str, pattern: str) -> Kind:
    return Kind(metavar, expected, lambda text: text if re.fullmatch(pattern, text, re.ASCII) else None)


def _read_switch(text: str) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(text.lower())


def _read_thread_count(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MAX_THREADS else None


SWITCH = Kind("true|false", "true or false", _read_switch)
_THREAD_COUNT = Kind("N", f"a whole number from 1 to {MAX_THREADS}", _read_thread_count)
_NAME = _matching("NAME", "a name that LLVM knows", r"[A-Za-z][\w.-]*")
_FEATURES = _matching("+A,-B", "a list such as +avx2,-fma", r"([+-][\w.-]+(,[+-][\w.-]+)*)?")


def _option(kind: Kind, help: str) -> dict[str, object]:
    return {"kind": kind, "help": help}


@dataclass(frozen=True)
class Options:
    target: str = field(default="cpu", metadata=_option(_one_of("cpu"), "What to compile for."))
    cache: bool = field(default=True, metadata=_option(SWITCH, "Keep compiled programs on disk. Default: true."))
    threads: int | None = field(
        default=None,
        metadata=_option(_THREAD_COUNT, "Threads for each call. Default: the cores that this process may use."),
    )
    schedule: str = field(
        default="tuned",
        metadata=_option(_one_of("tuned", "plain"), "Tiled vector code (the default), or scalar loop nests."),
    )
    opt_level: int | None = field(
        default=None,
        metadata=_option(_one_of(0, 1, 2, 3), "Run LLVM's pipeline of this level in place of the short one."),
    )
    cpu: str | None = field(default=None, metadata=_option(_NAME, "LLVM's name of a processor. Default: the host's."))
    features: str = field(default="", metadata=_option(_FEATURES, "Instruction sets to add to or take from the cpu's."))
    triple: str | None = field(default=None, metadata=_option(_NAME, "LLVM's target triple. Default: the host's."))
    alias_scopes: bool = field(
        default=True, metadata=_option(SWITCH, "Tell LLVM which buffers cannot overlap. Default: true.")
    )

    @classmethod
    def resolve(cls, target: str, keywords: Mapping[str, object]) -> Options:
        """Keywords win over HLOCC_FLAGS, which wins over the defaults. A keyword of None is one not given."""
        values = _from_flags(os.environ.get("HLOCC_FLAGS", ""))
        for name, value in {"target": target, **keywords}.items():
            _check_name(name)
            if value is not None:
                values[name] = _read(name, value)
        return cls(**values)


DEFINITIONS = {definition.name: definition.metadata for definition in fields(Options)}


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def near_misses(name: str, known: Iterable[str]) -> str | None:
    """A hint for a misspelt name, if any known one is close."""
    close = difflib.get_close_matches(name, list(known))
    return f"did you mean {' or '.join(close)}?" if close else None


def _check_name(name: str) -> None:
    if name not in DEFINITIONS:
        hint = near_misses(name, DEFINITIONS) or f"the options are {', '.join(DEFINITIONS)}"
        raise OptionError(f"unknown option {name}", hint=hint)


def _read(name: str, value: object) -> object:
    if name == "target" and str(value) == "cuda":
        raise OptionError("the cuda target is not supported yet", hint="use the cpu target")
    kind: Kind = DEFINITIONS[name]["kind"]
    result = kind.read(str(value))
    if result is None:
        raise OptionError(f"option {name} must be {kind.expected}, not {value!r}")
    return result


def _from_flags(text: str) -> dict[str, Any]:
    """Read `--name=value` words. A switch alone is true."""
    values = {}
    try:
        for word in shlex.split(text) if text else ():
            flag, equals, value = word.partition("=")
            if not flag.startswith("--"):
                raise OptionError(f"expected --name=value, found {word!r}")
            name = flag[2:].replace("-", "_")
            _check_name(name)
            values[name] = _read(name, value if equals or DEFINITIONS[name]["kind"] is not SWITCH else True)
    except OptionError as error:
        raise OptionError(f"HLOCC_FLAGS: {error.message}", hint=error.hint) from None
    except ValueError as error:  # an open quotation mark
        raise OptionError(f"HLOCC_FLAGS: {error}") from None
    return values
