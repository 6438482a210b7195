import pytest

from hlocc.errors import OptionError
from hlocc.options import Options


def test_keywords_win_over_the_environment_which_wins_over_defaults(monkeypatch):
    monkeypatch.setenv("HLOCC_FLAGS", "--cache=false --threads=4 --opt-level=2 --features='+avx,-fma'")
    options = Options.resolve("cpu", {"threads": 3, "opt_level": None})
    assert options == Options(cache=False, threads=3, opt_level=2, features="+avx,-fma")


def test_text_and_python_values_mean_the_same():
    values = {"threads": 2, "alias_scopes": False, "opt_level": 1}
    assert Options.resolve("cpu", {name: str(value) for name, value in values.items()}) == Options(**values)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"thread": 2}, "did you mean threads"),
        ({"zzz": None}, "the options are target, cache"),
        ({"threads": 0}, "from 1 to 1024, not 0"),
        ({"threads": True}, "whole number"),
        ({"threads": 2.5}, "whole number"),
        ({"opt_level": 4}, "0 or 1 or 2 or 3"),
        ({"cache": "maybe"}, "true or false"),
        ({"features": "avx2"}, r"such as \+avx2"),
        ({"schedule": "fast"}, "tuned or plain"),
        ({"target": "cuda"}, "not supported yet"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(OptionError, match=message):
        Options.resolve("cpu", keywords)


@pytest.mark.parametrize("flags", ["threads=2", "--thread=2", "--threads", "--cpu='x", "--cache=2"])
def test_bad_flags_name_the_variable(monkeypatch, flags):
    monkeypatch.setenv("HLOCC_FLAGS", flags)
    with pytest.raises(OptionError, match=r"^HLOCC_FLAGS: "):
        Options.resolve("cpu", {})
