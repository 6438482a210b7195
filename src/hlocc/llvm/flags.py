"""Checks a user's LLVM flags, which LLVM would silently ignore if it did not know them, and says who takes each."""

from __future__ import annotations

import sys
from typing import NamedTuple

from hlocc.errors import OptionError
from hlocc.llvm import levels, tools
from hlocc.options import RETIRED_LLVM_FLAGS, Options, flag_name, near_misses

_PLUGIN_FLAGS = ("load-pass-plugin", "load")
_PIPELINE_FLAGS = ("passes", "p")
_OPT_FAMILIES = ("polly", "passes-ep-")


class Flags(NamedTuple):
    llvmlite: list[str]
    opt: list[str]  # if there are any, the system's `opt` optimises, and llvmlite only generates code


def check(options: Options) -> Flags:
    flags = []
    for flag in options.llvm_flags:
        if flag_name(flag) in RETIRED_LLVM_FLAGS:
            print(f"hlocc: notice: LLVM has retired the flag -{flag_name(flag)}; it has no effect", file=sys.stderr)
        else:
            flags.append(flag)
    flags.sort(key=lambda flag: flag_name(flag) not in _PLUGIN_FLAGS)  # a plug-in's own flags exist once it is loaded
    names = list(map(flag_name, flags))
    needs_opt = any(name.startswith(_OPT_FAMILIES) or name in (*_PLUGIN_FLAGS, *_PIPELINE_FLAGS) for name in names)

    known = built_in = tools.llvmlite_flags() if flags else frozenset()
    if needs_opt:
        known = tools.opt_flags(options, [flag for flag in flags if flag_name(flag) in _PLUGIN_FLAGS])
        if "polly" not in known and any(name.startswith("polly") for name in names):
            raise OptionError(f"{tools.find_opt(options)} was built without Polly", hint=tools.INSTALL_HINT)
    for name in names:
        if name not in known:
            candidates = (f"-{each}" for each in sorted({*known, "polly", "passes", "load-pass-plugin"}))
            raise OptionError(f"unrecognized flag -{name}", hint=near_misses(f"-{name}", candidates))

    if any(name.startswith("polly-") for name in names) and not {"polly", *_PIPELINE_FLAGS} & set(names):
        print("hlocc: notice: the -polly-* flags have no effect without -polly", file=sys.stderr)

    tuned = levels.TUNED_FLAGS if levels.takes_tuned_flags(options) else []
    own = [*tuned, *(flag for flag in flags if flag_name(flag) in built_in)]
    return Flags(own, [*flags, *_pipeline(options, names)] if needs_opt else [])


def _pipeline(options: Options, names: list[str]) -> list[str]:
    if any(name in _PIPELINE_FLAGS for name in names):
        return []
    if options.opt_level is None or (options.uses_polly and not options.opt_level):
        raise OptionError("Polly and pass plug-ins run inside LLVM's own pipelines", hint="use opt_level 1, 2 or 3")
    return [f"-O{options.opt_level}"]
