"""Limits on input, far above real use. Within them, no stage runs out of stack or overflows a 64-bit index."""

MAX_SOURCE_BYTES = 1 << 31
MAX_RANK = 64  # NumPy's own limit
MAX_ELEMENTS = 1 << 56  # in one array, counting an empty dimension as 1
MAX_TUPLE_DEPTH = 64
MAX_CALL_DEPTH = 100
