"""Every HLO opcode, one row each. The parser, printer, verifier and cost model all read these rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

REQUIRED: Any = object()
MANY = 1 << 30

PREDS = frozenset({"pred"})
INTEGERS = frozenset({"signed", "unsigned"})
FLOATS = frozenset({"float"})
BITS = PREDS | INTEGERS
REALS = INTEGERS | FLOATS
INEXACT = FLOATS | {"complex"}
NUMBERS = INTEGERS | INEXACT
ARRAYS = PREDS | NUMBERS
ANYTHING = ARRAYS | {"token", "tuple"}

# Attributes that any instruction may carry, and that have no bearing on its value.
ANNOTATIONS = frozenset(
    {"metadata", "sharding", "frontend_attributes", "backend_config", "control-predecessors", "statistics", "origin"}
)


class Attribute(NamedTuple):
    name: str
    kind: str  # "computation", "computations", "shapes" or a key of attribute_text.CODECS
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()  # the words that it may be, if it is a word


@dataclass(frozen=True)
class Opcode:
    name: str
    arity: tuple[int, int]  # the fewest and the most operands
    kinds: frozenset[str]  # the kinds of element that operands may have
    attributes: dict[str, Attribute]
    annotations: frozenset[str]  # the other attributes that it may carry, which are kept as text
    elementwise: bool
    cost: int  # rough vector instructions per element

    @cached_property
    def blank(self) -> dict[str, Any]:
        """Every attribute with its default, or REQUIRED."""
        return {name: attribute.default for name, attribute in self.attributes.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(name for name, default in self.blank.items() if default is REQUIRED)


OPCODES: dict[str, Opcode] = {}


def _op(
    names: str,
    arity: int | tuple[int, int],
    kinds: frozenset[str],
    *attributes: Attribute,
    cost: int = 0,
    notes: str = "",
    elementwise: bool = False,
) -> None:
    """Add a row for each of `names`. `notes` lists the annotations that are theirs alone."""
    bounds = (arity, arity) if isinstance(arity, int) else arity
    by_name = {attribute.name: attribute for attribute in attributes}
    annotations = ANNOTATIONS.union(notes.split()).difference(by_name)
    for name in names.split():
        OPCODES[name] = Opcode(name, bounds, kinds, by_name, annotations, elementwise, cost)


def _elementwise(names: str, arity: int, kinds: frozenset[str], cost: int, *attributes: Attribute) -> None:
    notes = "result_accuracy" if arity == 1 else ""
    _op(names, arity, kinds, *attributes, cost=cost, notes=notes, elementwise=True)


def _int(name: str, default: Any = REQUIRED) -> Attribute:
    return Attribute(name, "int", default)


def _ints(name: str, default: Any = REQUIRED) -> Attribute:
    return Attribute(name, "ints", default)


def _flag(name: str, default: bool = False) -> Attribute:
    return Attribute(name, "bool", default)


def _word(name: str, choices: str, default: Any = REQUIRED) -> Attribute:
    return Attribute(name, "word", default, tuple(choices.split()))


def _callee(name: str, default: Any = REQUIRED) -> Attribute:
    return Attribute(name, "computation", default)


_ANY_COUNT, _SOME = (0, MANY), (1, MANY)
_DIMENSIONS = _ints("dimensions")
_TO_APPLY = _callee("to_apply")
_WINDOW = Attribute("window", "window", ())
_PRECISION = Attribute("operand_precision", "words", ())
_ALIASING = Attribute("output_to_operand_aliasing", "aliasing", ())

# Elementwise, with the cost of each.
_elementwise("negate sign abs", 1, NUMBERS, 1)
_elementwise("not", 1, BITS, 1)
_elementwise("popcnt count-leading-zeros", 1, INTEGERS, 6)
_elementwise("floor ceil round-nearest-even is-finite", 1, FLOATS, 1)
_elementwise("round-nearest-afz", 1, FLOATS, 4)
_elementwise("real imag", 1, INEXACT, 0)
_elementwise("sqrt rsqrt", 1, INEXACT, 6)
_elementwise("exponential log", 1, INEXACT, 15)
_elementwise("exponential-minus-one log-plus-one logistic", 1, INEXACT, 20)
_elementwise("sine cosine tanh cbrt", 1, INEXACT, 25)
_elementwise("erf", 1, FLOATS, 25)
_elementwise("tan asin acos sinh cosh asinh acosh atanh", 1, INEXACT, 30)
_elementwise("convert", 1, ARRAYS, 1)
_elementwise("bitcast-convert", 1, ARRAYS, 0)  # between widths, it adds or drops the last dimension
_elementwise("reduce-precision", 1, FLOATS, 8, _int("exponent_bits"), _int("mantissa_bits"))
_elementwise("add multiply maximum minimum", 2, ARRAYS, 1)
_elementwise("subtract", 2, NUMBERS, 1)
_elementwise("divide", 2, NUMBERS, 6)
_elementwise("remainder", 2, REALS, 20)
_elementwise("power", 2, NUMBERS, 50)
_elementwise("atan2", 2, INEXACT, 35)
_elementwise("complex", 2, FLOATS, 0)
_elementwise("mulhi", 2, INTEGERS, 6)
_elementwise("and or xor", 2, BITS, 1)
_elementwise("shift-left shift-right-logical shift-right-arithmetic", 2, INTEGERS, 1)
_elementwise("stochastic-convert", 2, REALS, 10)
_elementwise(
    "compare", 2, ARRAYS, 1,
    _word("direction", "EQ NE LT LE GT GE"), _word("type", "FLOAT TOTALORDER SIGNED UNSIGNED", None),
)  # fmt: skip
_elementwise("select", 3, ARRAYS, 1)
_elementwise("clamp", 3, ARRAYS, 2)

# Sources. A parameter's `number` and a constant's `literal` are written where operands would be.
_op("parameter", 0, ANYTHING, notes="parameter_replication")
_op("constant partition-id replica-id", 0, ANYTHING)
_op("iota", 0, ARRAYS, _int("iota_dimension"), cost=1)

# Data movement.
_op("copy", 1, ANYTHING)
_op("bitcast", 1, ARRAYS)
_op("reshape", 1, ARRAYS, notes="inferred_dimension")
_op("broadcast", 1, ARRAYS, _ints("dimensions", ()))
_op("transpose reverse", 1, ARRAYS, _DIMENSIONS)
_op("slice", 1, ARRAYS, Attribute("slice", "ranges"))
_op("pad", 2, ARRAYS, Attribute("padding", "padding", ()))
_op("concatenate", _SOME, ARRAYS, _DIMENSIONS)
_op("dynamic-slice", _SOME, ARRAYS, _ints("dynamic_slice_sizes"))
_op("dynamic-update-slice", (2, MANY), ARRAYS)
_op(
    "gather", 2, ARRAYS,
    _ints("offset_dims"), _ints("collapsed_slice_dims"), _ints("start_index_map"),
    _ints("operand_batching_dims", ()), _ints("start_indices_batching_dims", ()),
    _int("index_vector_dim"), _ints("slice_sizes"), _flag("indices_are_sorted"),
)  # fmt: skip
_op(
    "scatter", (3, MANY), ARRAYS,
    _ints("update_window_dims"), _ints("inserted_window_dims"), _ints("scatter_dims_to_operand_dims"),
    _ints("input_batching_dims", ()), _ints("scatter_indices_batching_dims", ()),
    _int("index_vector_dim"), _flag("indices_are_sorted"), _flag("unique_indices"), _TO_APPLY,
)  # fmt: skip

# Reductions and their kin.
_op("reduce", (2, MANY), ARRAYS, _DIMENSIONS, _TO_APPLY, cost=1)
_op("reduce-window", (2, MANY), ARRAYS, _WINDOW, _TO_APPLY, cost=1)
_op("select-and-scatter", 3, ARRAYS, _WINDOW, _callee("select"), _callee("scatter"), cost=1)
_op("map", _SOME, ARRAYS, _ints("dimensions", ()), _TO_APPLY, cost=1)
_op("scan", _SOME, ARRAYS, _DIMENSIONS, _int("num_carries"), _flag("is_reverse"), _TO_APPLY, notes="is_associative")
_op("sort", _SOME, ARRAYS, _DIMENSIONS, _flag("is_stable"), _TO_APPLY)
_op("topk", 1, BITS | FLOATS, _int("k"), _flag("largest", True), notes="is_stable")

# Contractions, linear algebra and transforms.
_DOT_DIMENSIONS = [_ints(f"{side}_{role}_dims", ()) for side in ("lhs", "rhs") for role in ("batch", "contracting")]
_op("dot", 2, ARRAYS, *_DOT_DIMENSIONS, _PRECISION, _word("algorithm", "", None), cost=1)
_op("ragged-dot", 3, ARRAYS, *_DOT_DIMENSIONS, _ints("lhs_ragged_dims"), _ints("rhs_group_dims", ()), _PRECISION)
_op(
    "convolution", 2, ARRAYS,
    _WINDOW, Attribute("dim_labels", "labels"), _int("feature_group_count", 1), _int("batch_group_count", 1),
    _PRECISION, cost=1,
)  # fmt: skip
_op("fft", 1, INEXACT, _word("fft_type", "FFT IFFT RFFT IRFFT"), _ints("fft_length"))
_op("cholesky", 1, INEXACT, _flag("lower"))
_op(
    "triangular-solve", 2, INEXACT,
    _flag("left_side"), _flag("lower"), _flag("unit_diagonal"),
    _word("transpose_a", "NO_TRANSPOSE TRANSPOSE ADJOINT"),
)  # fmt: skip
_BATCH_NORM = Attribute("epsilon", "float"), _int("feature_index")
_op("batch-norm-training", 3, FLOATS, *_BATCH_NORM)
_op("batch-norm-inference batch-norm-grad", 5, FLOATS, *_BATCH_NORM)

# Random numbers.
_op("rng", 2, BITS | FLOATS, _word("distribution", "rng_uniform rng_normal"))
_op("rng-bit-generator", 1, INTEGERS, _word("algorithm", "rng_default rng_three_fry rng_philox"))
_op("rng-get-and-update-state", 0, ANYTHING, _int("delta"))

# Tuples, calls and control flow. A conditional on a pred has its branches in the order (true, false).
_op("tuple", _ANY_COUNT, ANYTHING)
_op("get-tuple-element", 1, frozenset({"tuple"}), _int("index"))
_op("call", _ANY_COUNT, ANYTHING, _TO_APPLY, notes="is_composite")
_op(
    "fusion",
    _ANY_COUNT,
    ANYTHING,
    _word("kind", "kLoop kInput kOutput kCustom"),
    _callee("calls"),
    notes=_ALIASING.name,
)
_op("while", 1, ANYTHING, _callee("condition"), _callee("body"))
_op("conditional", (2, MANY), ANYTHING, Attribute("branch_computations", "computations"))
_op(
    "custom-call", _ANY_COUNT, ANYTHING,
    Attribute("custom_call_target", "string"), Attribute("operand_layout_constraints", "shapes", None),
    _flag("custom_call_has_side_effect"), _ALIASING, _word("api_version", "", "API_VERSION_ORIGINAL"),
    Attribute("called_computations", "computations", ()), _callee("to_apply", None),
    Attribute("backend_config", "string", ""),
    notes="window dim_labels feature_group_count batch_group_count operand_precision padding_type literal schedule",
)  # fmt: skip

# Ordering, and wrappers for work that may overlap with other work.
_op("after-all", _ANY_COUNT, frozenset({"token"}))
_op("add-dependency", 2, ANYTHING)
_op("opt-barrier", 1, ANYTHING)
_op("domain", 1, ANYTHING, notes="domain")
_op("async-start", _ANY_COUNT, ANYTHING, _callee("calls"), notes="async_execution_thread")
_op("async-update async-done", 1, frozenset({"tuple"}), notes="async_execution_thread")
_op("copy-start", 1, ANYTHING, notes="cross_program_prefetch_index")
_op("copy-done all-reduce-done all-gather-done collective-permute-done", 1, ANYTHING)

# Bounded dynamic shapes.
_op("get-dimension-size", 1, ARRAYS, _DIMENSIONS)
_op("set-dimension-size", 2, ARRAYS, _DIMENSIONS)
_op("dynamic-reshape", _SOME, ARRAYS)

# Collectives. Replica groups have several spellings, and are kept as written.
_CHANNEL = _int("channel_id", None)
_GROUPS = _CHANNEL, Attribute("replica_groups", "text", "{}"), _flag("constrain_layout")
_GLOBAL_IDS = _flag("use_global_device_ids")
_op("all-reduce all-reduce-start", _SOME, ARRAYS, *_GROUPS, _GLOBAL_IDS, _TO_APPLY)
_op("all-gather all-gather-start", _SOME, ARRAYS, *_GROUPS, _GLOBAL_IDS, _DIMENSIONS)
_op("reduce-scatter", _SOME, ARRAYS, *_GROUPS, _GLOBAL_IDS, _DIMENSIONS, _TO_APPLY)
_op("all-to-all", _SOME, ARRAYS, *_GROUPS, _ints("dimensions", ()))
_op("ragged-all-to-all", 6, ARRAYS, *_GROUPS)
_op("collective-broadcast", _SOME, ARRAYS, *_GROUPS)
_op("collective-permute collective-permute-start", _SOME, ARRAYS, _CHANNEL, Attribute("source_target_pairs", "pairs"))

# Transfers to and from the host and other devices.
_op("infeed", 1, frozenset({"token"}), Attribute("infeed_config", "string", ""))
_op("outfeed", 2, ANYTHING, Attribute("outfeed_config", "string", ""), notes="outfeed_shape")
_op("send", 2, ANYTHING, _CHANNEL, _flag("is_host_transfer"))
_op("recv send-done recv-done", 1, ANYTHING, _CHANNEL, _flag("is_host_transfer"))

ELEMENTWISE = frozenset(name for name, row in OPCODES.items() if row.elementwise)
CALLERS = frozenset(
    name for name, row in OPCODES.items() if any(a.kind.startswith("computation") for a in row.attributes.values())
)
TRANSFERS = frozenset({"infeed", "outfeed", "send", "recv"})  # these always have an effect
