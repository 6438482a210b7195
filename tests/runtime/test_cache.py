import dataclasses
import os

import pytest

from hlocc.hlo.dtypes import BF16, S32, TOKEN
from hlocc.hlo.shapes import Layout, Shape, tuple_shape
from hlocc.llvm.target import machine_for
from hlocc.options import Options
from hlocc.runtime import cache
from hlocc.runtime.abi import Image, Signature

ARRAY = Shape(BF16, (2, 3), Layout((0, 1), ((8, 128),), "S(1)"), dynamic=(1,))
RESULT = tuple_shape([ARRAY, tuple_shape([]), Shape(TOKEN, (0,))])
IMAGE = Image(
    Signature("m\né", ("a", "b"), (ARRAY, Shape(S32)), RESULT, {0: 0}), (b"x\n", b""), b"\n\0", 64, 128, ("f",)
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_round_trip_is_private(folder):
    assert cache.get("a") is None
    cache.put("a", IMAGE)
    assert cache.get("a") == IMAGE
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def test_keys_tell_texts_options_and_machines_apart():
    options, machine = Options(), machine_for(Options())
    variants = [
        ("a", options, machine),
        ("b", options, machine),
        ("a", Options(opt_level=1), machine),
        ("a", options, dataclasses.replace(machine, l2_bytes=1)),
    ]
    assert len({cache.key(*variant) for variant in variants * 2}) == len(variants)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b + b"\0"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.put("a", IMAGE)
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("a") is None


def test_an_entry_that_others_could_write_is_a_miss(folder):
    cache.put("a", IMAGE)
    next(folder.iterdir()).chmod(0o666)
    assert cache.get("a") is None


def test_an_unusable_folder_is_no_error(folder):
    folder.write_text("a file")
    cache.put("a", IMAGE)
    assert cache.get("a") is None


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 4500)
    for age, key in enumerate("abcd"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.hlocc", (age, age))
    cache.read("a")
    cache.write("e", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == list("acde")
