"""HLO: its graph, and reading, checking and printing it."""

from hlocc.hlo.parser import parse, parse_all
from hlocc.hlo.printer import to_text
from hlocc.hlo.sources import read
from hlocc.hlo.verifier import verify

__all__ = ["parse", "parse_all", "read", "to_text", "verify"]
