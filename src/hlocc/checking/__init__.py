"""Ways to check the compiler: seeded arguments, comparison of results, XLA as a second opinion, and fuzzers."""
