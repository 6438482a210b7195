"""Index algebra: positions in arrays as expressions over loop variables with known ranges."""
