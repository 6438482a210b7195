"""The one set that every local expansion joins."""

from hlocc.passes.rewrite import RuleSet

EXPANSIONS = RuleSet()
