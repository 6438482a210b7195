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
        ({"llvm_flags": [3]}, "a list of flags"),
        ({"dump_to": True}, "must be a path"),
        ({"pre_optimization_hook": 3}, "must be a function"),
        ({"pre_optimization_hook": "os:nonesuch"}, "cannot import the hook"),
        ({"disable_passes": "fusion"}, "some of arithmetic"),
        ({"target": "tpu"}, "must be cpu or cuda"),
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


@pytest.mark.parametrize("variable", ["HLOCC_FLAGS", "XLA_FLAGS", "TF_XLA_FLAGS"])
@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--xla_cpu_llvm_cl_opts=-a,-b=1", {"llvm_flags": ["-a", "-b=1"]}),
        ("--xla_cpu_llvm_cl_opts='a, b'", {"llvm_flags": ["-a", "-b"]}),
        ('--xla_backend_extra_options="-a=1,xla_cpu_other=2,-b"', {"llvm_flags": ["-a=1", "-b"]}),
        ("--xla_cpu_llvm_opt_level=1", {"opt_level": 1}),
        ("--xla_backend_optimization_level=1 --xla_backend_optimization_level=3", {"opt_level": 3}),
        ("--xla_llvm_disable_expensive_passes", {"opt_level": "short"}),
        ("--xla_emit_alias_scope=false", {"alias_scopes": False}),
        ("--xla_llvm_enable_alias_scope_metadata=false --xla_llvm_enable_noalias_metadata", {"alias_scopes": False}),
        ("--xla_disable_hlo_passes=other,while-loop-invariant-code-motion", {"disable_passes": "hoist-invariants"}),
        ("--xla_dump_to='/a b'", {"dump_to": "/a b"}),
        ("--xla_cpu_max_isa=avx2", {"max_isa": "AVX2"}),
        ("--xla_cpu_multi_thread_eigen=false", {"threads": 1}),
    ],
)
def test_xlas_flags(monkeypatch, variable, flags, keywords):
    expected = Options.resolve("cpu", keywords)
    monkeypatch.setenv(variable, flags)
    assert Options.resolve("cpu", {}) == expected


def test_the_rest_of_a_shared_variable_is_passed_over(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0 --threads=7 --xla_cpu_ftz stray --xla_dump_to=x")
    assert Options.resolve("cpu", {}) == Options()
    monkeypatch.setenv("HLOCC_FLAGS", "--xla_dump_too=x")
    with pytest.raises(OptionError, match=r"did you mean xla_dump_to"):
        Options.resolve("cpu", {})


def test_a_shared_variable_may_name_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    with pytest.raises(OptionError, match=r"^XLA_FLAGS: .*neither flags nor a file"):
        Options.resolve("cpu", {})
    (tmp_path / "flags").write_text("--xla_cpu_ftz\n--xla_backend_optimization_level=1\n")
    assert Options.resolve("cpu", {}).opt_level == 1


def test_llvm_flags_add_up_and_keep_the_commas_of_their_values(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_llvm_cl_opts=-a")
    options = Options.resolve("cpu", {"llvm_flags": "--b -passes=f(x,y),z,-c=/d e"})
    assert options.llvm_flags == ("-a", "-b", "-passes=f(x,y),z", "-c=/d e")


@pytest.mark.parametrize(
    ("keywords", "schedule", "level", "is_cached"),
    [
        ({}, "tuned", None, True),
        ({"opt_level": 0}, "plain", 0, True),
        ({"opt_level": 0, "schedule": "tuned"}, "tuned", 0, True),
        ({"schedule": "plain"}, "plain", 2, True),
        ({"llvm_flags": ["-a"]}, "tuned", 2, False),
        ({"llvm_flags": ["-a"], "opt_level": "short"}, "tuned", None, False),
        ({"llvm_flags": ["-polly"]}, "plain", 3, False),
        ({"llvm_flags": ["-polly", "-polly=false"]}, "tuned", 2, False),
        ({"post_optimization_hook": "builtins:print"}, "tuned", None, False),
    ],
)
def test_defaults_that_follow_from_other_options(keywords, schedule, level, is_cached):
    options = Options.resolve("cpu", keywords)
    assert (options.schedule, options.opt_level, options.cache) == (schedule, level, is_cached)
