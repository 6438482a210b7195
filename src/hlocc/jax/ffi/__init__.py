"""XLA's foreign function interface, both ways: hlocc's programs call its handlers, and XLA calls hlocc's programs."""
