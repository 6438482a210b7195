"""HLO to HLO."""
