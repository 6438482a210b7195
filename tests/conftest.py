"""Keeps tests away from the user's compile cache and flags."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    os.environ["HLOCC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("HLOCC_FLAGS", None)
    os.environ.pop("TF_XLA_FLAGS", None)
