"""Every option, once. Keywords, command-line flags and the environment all read this table."""

from __future__ import annotations

import difflib
import os
import pkgutil
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from hlocc import xla_flags
from hlocc.errors import OptionError

MAX_THREADS = 1024
COMPUTE_CAPABILITIES = (70, 72, 75, 80, 86, 87, 89, 90, 100, 120)
MAX_DEVICES = 1 << 16
OPTIONAL_PASSES = ("arithmetic", "hoist-invariants", "skip-known-zeros", "split-batched-loops", "block-time-steps")
RETIRED_LLVM_FLAGS = frozenset(
    {
        "disable-inlined-alloca-merging",
        "enable-new-pm",
        "enable-loop-simplifycfg",
        "enable-no-trapping-math",
        "enable-unsafe-fp-math",
        "opaque-pointers",
        "vectorize-slp-aggressive",
        "use-gvn-after-vectorization",
    }
)

Hook = Callable[[Any], object]  # takes an llvmlite `ModuleRef`; may return a replacement


class Kind(NamedTuple):
    """The values that an option takes."""

    metavar: str
    expected: str
    read: Callable[[Any], object]  # from a Python value or its text to the option's value, or to None if it is bad
    is_list: bool = False  # so that giving it again adds to it


def _one_of(*choices: object) -> Kind:
    spellings = {str(choice).lower(): choice for choice in choices}
    names = list(map(str, choices))
    return Kind("|".join(names), " or ".join(names), lambda value: spellings.get(str(value).lower()))


def _matching(metavar: str, expected: str, pattern: str) -> Kind:
    return Kind(metavar, expected, lambda value: str(value) if re.fullmatch(pattern, str(value), re.ASCII) else None)


def _list_of(metavar: str, expected: str, split: Callable[[str], list[str] | None]) -> Kind:
    def read(value: object) -> tuple[str, ...] | None:
        texts = value if isinstance(value, list | tuple) else [value]
        parts = [split(text) if isinstance(text, str) and "\0" not in text else None for text in texts]
        return None if None in parts else tuple(item for part in parts for item in part or ())

    return Kind(metavar, expected, read, is_list=True)


def _read_switch(value: object) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())


def _count_up_to(most: int) -> Kind:
    def read(value: object) -> int | None:
        text = str(value)
        return int(text) if re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most else None

    return Kind("N", f"a whole number from 1 to {most}", read)


def _read_path(value: object) -> str | None:
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    return path if path and "\0" not in path else None


def _read_hook(value: object) -> object:
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise OptionError(f"cannot import the hook {value}: {error}") from None
    return value if callable(value) else None


def _split_llvm_flags(text: str) -> list[str]:
    """Commas and spaces part flags, but `-a=1,2` is one flag. The dash may be left out."""
    flags: list[str] = []
    is_in_value = False
    for part in filter(None, map(str.strip, re.split(r",|\s+(?=-)", text))):
        if is_in_value and not part.startswith("-"):
            flags[-1] += f",{part}"
        else:
            flags.append("-" + part.lstrip("-"))
            is_in_value = part.startswith("-") and "=" in part
    return flags


def _split_passes(text: str) -> list[str] | None:
    names = list(filter(None, text.split(",")))
    return names if set(names) <= set(OPTIONAL_PASSES) else None


SWITCH = Kind("true|false", "true or false", _read_switch)
_THREAD_COUNT, _DEVICE_COUNT = _count_up_to(MAX_THREADS), _count_up_to(MAX_DEVICES)
_NAME = _matching("NAME", "a name that LLVM knows", r"[A-Za-z][\w.-]*")
_FEATURES = _matching("+A,-B", "a list such as +avx2,-fma", r"([+-][\w.-]+(,[+-][\w.-]+)*)?")
_PATH = Kind("PATH", "a path", _read_path)
_HOOK = Kind("MODULE:FUNCTION", "a function", _read_hook)
_LLVM_FLAGS = _list_of("-A,-B=N", "a list of flags", _split_llvm_flags)
_PASSES = _list_of("A,B", f"a list of some of {', '.join(OPTIONAL_PASSES)}", _split_passes)
_ISAS = "SSE4_2 AVX AVX2 AVX512 AVX512_VNNI AVX512_BF16 AMX AMX_FP16 NEON SVE SVE2"
_ISA = _one_of(*_ISAS.split())._replace(metavar="ISA")


def _option(kind: Kind, help: str) -> dict[str, object]:
    return {"kind": kind, "help": help}


@dataclass(frozen=True)
class Options:
    target: str = field(default="cpu", metadata=_option(_one_of("cpu", "cuda"), "What to compile for."))
    cache: bool = field(default=True, metadata=_option(SWITCH, "Keep compiled programs on disk. Default: true."))
    threads: int | None = field(
        default=None,
        metadata=_option(_THREAD_COUNT, "Threads for each call. Default: the cores that this process may use."),
    )
    replicas: int | None = field(
        default=None, metadata=_option(_DEVICE_COUNT, "For collectives. Default: the module's replica_count.")
    )
    partitions: int | None = field(
        default=None, metadata=_option(_DEVICE_COUNT, "For collectives. Default: the module's num_partitions.")
    )
    schedule: str = field(
        default="tuned",
        metadata=_option(
            _one_of("tuned", "plain"), "Tiled vector code, or scalar loop nests. Default: tuned, save for -O0 or Polly."
        ),
    )
    opt_level: int | None = field(  # None is the short pipeline
        default=None,
        metadata=_option(
            _one_of(0, 1, 2, 3, "short"), "LLVM's pipeline. Default: short; 2 for plain, cuda or flags; 3 for Polly."
        ),
    )
    cpu: str | None = field(default=None, metadata=_option(_NAME, "LLVM's name of a processor. Default: the host's."))
    features: str = field(default="", metadata=_option(_FEATURES, "Instruction sets to add to or take from the cpu's."))
    max_isa: str | None = field(default=None, metadata=_option(_ISA, "Use nothing newer than this, such as AVX2."))
    triple: str | None = field(default=None, metadata=_option(_NAME, "LLVM's target triple. Default: the host's."))
    sm: int | None = field(
        default=None,
        metadata=_option(
            _one_of(*COMPUTE_CAPABILITIES)._replace(metavar="N"), "Compute capability. Default: the GPU's, or else 70."
        ),
    )
    alias_scopes: bool = field(
        default=True, metadata=_option(SWITCH, "Tell LLVM which buffers cannot overlap. Default: true.")
    )
    invariant_loads: bool = field(
        default=True, metadata=_option(SWITCH, "Tell LLVM which buffers never change. Default: true.")
    )
    disable_passes: tuple[str, ...] = field(default=(), metadata=_option(_PASSES, "HLO passes to leave out."))
    llvm_flags: tuple[str, ...] = field(default=(), metadata=_option(_LLVM_FLAGS, "LLVM's own flags, such as -polly."))
    llvm_opt: str | None = field(
        default=None, metadata=_option(_PATH, "LLVM's opt, for Polly, plug-ins and -passes. Default: opt-22.")
    )
    dump_to: str | None = field(default=None, metadata=_option(_PATH, "A folder for every stage, or - for stdout."))
    pre_optimization_hook: Hook | None = field(
        default=None, metadata=_option(_HOOK, "Gets the LLVM module before LLVM's passes.")
    )
    post_optimization_hook: Hook | None = field(
        default=None, metadata=_option(_HOOK, "Gets the LLVM module after LLVM's passes.")
    )

    @classmethod
    def resolve(cls, target: str, keywords: Mapping[str, object]) -> Options:
        """Keywords win over HLOCC_FLAGS, that over XLA's variables, and those over the defaults. Lists add up.

        A keyword of None is one not given.
        """
        values: dict[str, Any] = {}
        for variable in (*xla_flags.VARIABLES, "HLOCC_FLAGS"):
            if text := os.environ.get(variable):
                try:
                    for settings in xla_flags.settings(text) if variable in xla_flags.VARIABLES else _settings(text):
                        _apply(settings, values)
                except OptionError as error:
                    raise OptionError(f"{variable}: {error.message}", hint=error.hint) from None
        _apply({"target": target, **keywords}, values)

        given = cls(**values)
        values = given._implied() | values
        if values.get("opt_level") == "short":
            del values["opt_level"]
        values["cache"] = given.cache and not given.needs_whole_module
        return cls(**values)

    @property
    def needs_whole_module(self) -> bool:
        """Whether someone is looking, so that the program must be one LLVM module, and be compiled afresh."""
        return bool(self.llvm_flags or self.dump_to or self.pre_optimization_hook or self.post_optimization_hook)

    @property
    def uses_polly(self) -> bool:
        values = [flag.partition("=")[2] for flag in self.llvm_flags if flag_name(flag) == "polly"]
        return bool(values) and _read_switch(values[-1]) is not False

    def _implied(self) -> dict[str, Any]:
        """The defaults that follow from other options. Most flags tune passes that the short pipeline lacks."""
        if self.uses_polly:
            return {"schedule": "plain", "opt_level": 3}
        if self.opt_level == 0:
            return {"schedule": "plain"}
        has_flags = any(flag_name(flag) not in RETIRED_LLVM_FLAGS for flag in self.llvm_flags)
        return {"opt_level": 2} if has_flags or self.schedule == "plain" or self.target == "cuda" else {}


DEFINITIONS = {definition.name: definition.metadata for definition in fields(Options)}


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_name(llvm_flag: str) -> str:
    return llvm_flag.lstrip("-").partition("=")[0]


def near_misses(name: str, known: Iterable[str]) -> str | None:
    """A hint for a misspelt name, if any known one is close."""
    close = difflib.get_close_matches(name, list(known))
    return f"did you mean {' or '.join(close)}?" if close else None


def _apply(settings: Mapping[str, object], values: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name not in DEFINITIONS:
            hint = near_misses(name, [*DEFINITIONS, *xla_flags.MEANINGS]) or f"the options are {', '.join(DEFINITIONS)}"
            raise OptionError(f"unknown option {name}", hint=hint)
        if value is not None:
            result = _read(name, value)
            values[name] = values.get(name, ()) + result if DEFINITIONS[name]["kind"].is_list else result


def _read(name: str, value: object) -> object:
    kind: Kind = DEFINITIONS[name]["kind"]
    result = kind.read(value)
    if result is None:
        raise OptionError(f"option {name} must be {kind.expected}, not {value!r}")
    return result


def _settings(text: str) -> Iterator[Mapping[str, object]]:
    """Read the `--name=value` words of HLOCC_FLAGS, which may be XLA's too. A switch alone is true."""
    try:
        words = shlex.split(text)
    except ValueError as error:  # an open quotation mark
        raise OptionError(str(error)) from None
    for word in words:
        flag, equals, value = word.partition("=")
        if not flag.startswith("--"):
            raise OptionError(f"expected --name=value, found {word!r}")
        name = flag[2:].replace("-", "_")
        if name in xla_flags.MEANINGS:
            yield xla_flags.MEANINGS[name](value if equals else "true")
        else:
            is_switch = name in DEFINITIONS and DEFINITIONS[name]["kind"] is SWITCH
            yield {name: True if is_switch and not equals else value}
