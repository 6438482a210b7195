"""PJRT, the C interface through which JAX drives a back end.

Whatever a call of a compiled function touches is native, as is every destructor: JAX runs those on any thread, even
while Python exits. The rest is Python.
"""
