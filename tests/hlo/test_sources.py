"""Reading programs from strings, bytes and files, in every format."""

import subprocess
import sys

import numpy as np
import pytest

from hlocc import hlo
from hlocc.errors import Error, ParseError, UnsupportedError
from hlocc.hlo import sources

TEXT = "main { x = f32[] constant(1) }"
WEIGHTS = np.random.default_rng(0).normal(size=40).astype(np.float32)


def test_text_bytes_and_paths(tmp_path):
    path = tmp_path / "odd {name}.hlo"
    path.write_text(TEXT, encoding="utf-8-sig")
    assert {hlo.read(given).text for given in (TEXT, TEXT.encode(), path, str(path))} == {TEXT}
    assert hlo.read(path).name == str(path)


def test_what_cannot_be_read(tmp_path, monkeypatch):
    for given, message in [
        (tmp_path / "absent.hlo", "No such file"),
        (tmp_path, "directory"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (7, "not int"),
    ]:
        with pytest.raises(Error, match=message):
            hlo.read(given)
    monkeypatch.setattr(sources, "MAX_SOURCE_BYTES", 10)
    with pytest.raises(UnsupportedError, match="larger than"):
        hlo.read(TEXT)


def test_hlo_needs_no_jax_and_other_formats_say_how_to_get_it():
    program = f"""
import sys
sys.modules["jax"] = sys.modules["jaxlib"] = None
from hlocc import errors, hlo
hlo.verify(hlo.parse(hlo.read({TEXT!r})))
try:
    hlo.read("func.func @main() {{ return }}")
except errors.Error as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "pip install 'hlocc[jax]'" in output


def export(argument=WEIGHTS, **options):
    jax = pytest.importorskip("jax")
    return jax.export.export(jax.jit(lambda x: x.sum() * WEIGHTS), **options)(argument)


def proto(exported):
    from jaxlib import _jax

    return _jax.mlir.mlir_module_to_xla_computation(exported.mlir_module()).as_serialized_hlo_module_proto()


def dumped_proto(exported):
    module = proto(exported)
    return bytes([0x0A, len(module) & 0x7F | 0x80, len(module) >> 7]) + module + b"\x1a\x00"


FORMATS = {
    "text": lambda exported: exported.mlir_module().encode(),
    "bytecode": lambda exported: exported.mlir_module_serialized,
    "artefact": lambda exported: bytes(exported.serialize()),
    "proto": proto,
    "dumped proto": dumped_proto,
}


@pytest.mark.parametrize("form", FORMATS)
def test_other_formats(form, tmp_path):
    data = FORMATS[form](export())
    (tmp_path / "model").write_bytes(data)
    for given in (data, tmp_path / "model"):
        module = hlo.parse(hlo.read(given))
        hlo.verify(module)
        (weights,) = (op for op in module.entry.instructions if op.opcode == "constant" and op.dims)
        assert weights["literal"].array.tobytes() == WEIGHTS.tobytes()
    with pytest.raises(ParseError, match="JAX cannot read it"):
        hlo.read(data[: len(data) // 3])


def test_exports_that_fix_no_platform_or_shape_are_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(UnsupportedError, match="several platforms"):
        hlo.read(export(platforms=["cpu", "cuda"]).serialize())
    with pytest.raises(UnsupportedError, match="symbolic shapes"):
        hlo.read(export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)).serialize())
