"""The C header of a built library."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlocc.hlo.shapes import Shape
from hlocc.libraries.interface import VERSION, Description, Status
from hlocc.runtime.arrays import major_to_minor

# A complex number is two of these. Floats that C lacks are passed as their bits.
_C_FLOATS = {"f32": "float", "f64": "double"}


class _Leaf(NamedTuple):
    name: str
    shape: Shape
    note: str = ""

    @property
    def c_type(self) -> str:
        dtype = self.shape.dtype.real
        return _C_FLOATS.get(dtype.name) or f"{'' if dtype.is_signed else 'u'}int{8 * dtype.bytes}_t"

    @property
    def comment(self) -> str:
        shape = self.shape
        order = f", major to minor {','.join(map(str, major_to_minor(shape)))}" if shape.layout else ""
        return f"/* {shape.without_layout()}{order}{self.note} */"


def identifier(text: str) -> str:
    """Letters and digits joined by single underscores: safe in a name, a comment and a string, in C and in IR."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def header(description: Description, libraries: str) -> str:
    """`libraries` has the linker's flags for what the object file needs."""
    name, signature, macro = description.name, description.signature, description.name.upper()
    named = zip(signature.parameter_names, signature.parameters, strict=True)
    leaves = [(parameter, leaf) for parameter, shape in named for leaf in shape.leaves()]
    # The number keeps a name apart from the others, and from C's keywords and macros.
    arguments = [_Leaf(identifier(f"arg{k} {parameter}"), leaf) for k, (parameter, leaf) in enumerate(leaves)]
    notes = {result: f"; may be {arguments[argument].name} itself" for result, argument in signature.aliases.items()}
    results = [_Leaf(f"result{k}", leaf, notes.get(k, "")) for k, leaf in enumerate(signature.result.leaves())]

    constants = {"INTERFACE_VERSION": VERSION, "ARGUMENT_COUNT": len(arguments), "RESULT_COUNT": len(results)}
    for kind, group in ("ARGUMENT", arguments), ("RESULT", results):
        constants |= {f"{kind}{k}_BYTES": leaf.shape.bytes for k, leaf in enumerate(group)}
    defines = "\n".join(f"#define {macro}_{key} {value}" for key, value in constants.items())
    statuses = ",\n".join(f"  {macro}_{status.name} = {status.value}" for status in Status)
    declared = [f"\n    const {leaf.c_type} *{leaf.name} {leaf.comment}" for leaf in arguments]
    declared += [f"\n    {leaf.c_type} *{leaf.name} {leaf.comment}" for leaf in results]

    return f"""\
/* The module {identifier(signature.name)}, built by hlocc for {description.cpu} on {description.triple}.
   As an object file it needs {libraries}. */
#ifndef HLOCC_{macro}_H
#define HLOCC_{macro}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{defines}

enum {name}_status {{
{statuses}
}};

/* The interface's version, the target, and the shapes of the parameters and the result, as JSON. */
extern const char {name}_description[];

/* Run the program and return a {name}_status. Any number of threads may call at once.

   arguments, results: a dense array for each that {name}_call lists, aligned to its element type. A result overlaps
       no other array, unless {name}_call says that it may be an argument itself.
   threads: how many to use, or 0 for the default.
   should_stop: null, or a function that long loops call now and then with `context`. Nonzero stops the run. */
int {name}_run(const void *const *arguments, void *const *results, int threads,
    int (*should_stop)(void *context), void *context);

/* {name}_run, with types and its defaults. */
static inline int {name}_call({",".join(declared) or "void"}) {{
  const void *const arguments[] = {{{", ".join(leaf.name for leaf in arguments) or "0"}}};
  void *const results[] = {{{", ".join(leaf.name for leaf in results) or "0"}}};
  return {name}_run(arguments, results, 0, 0, 0);
}}

#ifdef __cplusplus
}}
#endif

#endif
"""
