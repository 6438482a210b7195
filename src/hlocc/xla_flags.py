"""XLA's debug flags, old spellings and new, in terms of hlocc's options."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from hlocc.errors import OptionError

VARIABLES = ("TF_XLA_FLAGS", "XLA_FLAGS")  # a later one wins

_WORD = re.compile(r"""\s*(-[\w.-]*)(?:=(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(\S*)))?""")
_PASSES = {"algsimp": "arithmetic", "while-loop-invariant-code-motion": "hoist-invariants"}

Settings = dict[str, object]


def _sets(option: str) -> Callable[[str], Settings]:
    return lambda value: {option: value}


def _llvm_options_among(value: str) -> Settings:
    return {"llvm_flags": ",".join(item for item in value.split(",") if not item.startswith("xla_"))}


def _passes_among(value: str) -> Settings:
    return {"disable_passes": [_PASSES[name] for name in value.split(",") if name in _PASSES]}


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "1")


MEANINGS: dict[str, Callable[[str], Settings]] = {
    "xla_cpu_llvm_cl_opts": _sets("llvm_flags"),
    "xla_backend_extra_options": _llvm_options_among,
    "xla_cpu_llvm_opt_level": _sets("opt_level"),
    "xla_backend_optimization_level": _sets("opt_level"),
    "xla_llvm_disable_expensive_passes": lambda value: {"opt_level": "short"} if _is_true(value) else {},
    "xla_emit_alias_scope": _sets("alias_scopes"),
    # Scopes say nothing without lists, nor lists without scopes.
    "xla_llvm_enable_alias_scope_metadata": lambda value: {} if _is_true(value) else {"alias_scopes": value},
    "xla_llvm_enable_noalias_metadata": lambda value: {} if _is_true(value) else {"alias_scopes": value},
    "xla_llvm_enable_invariant_load_metadata": _sets("invariant_loads"),
    "xla_disable_hlo_passes": _passes_among,
    "xla_dump_to": lambda value: {"dump_to": value} if value else {},
    "xla_cpu_max_isa": lambda value: {"max_isa": value} if value else {},
    "xla_cpu_multi_thread_eigen": lambda value: {} if _is_true(value) else {"threads": 1},
}


def settings(text: str) -> Iterator[Settings]:
    """What the flags in one of XLA's variables set. The last repeat of a flag wins, and the unknown are passed over."""
    for name, value in dict(_flags(text)).items():
        if name in MEANINGS:
            yield MEANINGS[name](value)


def _flags(text: str) -> Iterator[tuple[str, str]]:
    if text.strip() and not text.lstrip().startswith("-"):
        try:
            text = Path(text).read_text(errors="replace")
        except OSError as error:
            raise OptionError(f"{text!r} is neither flags nor a file of them: {error.strerror}") from None
    position = 0
    while word := _WORD.match(text, position):  # as in XLA, a stray word ends the flags
        name, literal, escaped, bare = word.groups()
        value = literal if escaped is None else re.sub(r"\\(.)", r"\1", escaped)
        yield name.removeprefix("--"), next(each for each in (value, bare, "true") if each is not None)
        position = word.end()
