"""Built libraries: a program as an object file or a shared library with a C header, and opening one from Python."""
