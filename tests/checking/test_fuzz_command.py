"""`hlocc fuzz`, with the compiler."""

from dataclasses import replace

from click.testing import CliRunner

from hlocc.checking import engines
from hlocc.checking.child import Child
from hlocc.cli.main import main


def test_compiled_random_programs_agree_with_the_evaluator(tmp_path):
    result = CliRunner().invoke(main, ["fuzz", "--count", "150", "-o", str(tmp_path)])
    assert (result.exit_code, result.stdout) == (0, "150 programs, 0 failed\n")


def test_a_miscompiled_program_is_saved_small_with_a_command_that_runs_it(tmp_path, monkeypatch):
    def miscompile(child, function, case):
        return engines.run_compiled(replace(case, text=case.text.replace(" subtract(", " add(")))

    monkeypatch.setattr(Child, "call", miscompile)
    flags = ["--ops", "subtract,transpose", "--types", "f32", "--count", "20", "--findings", "1"]
    result = CliRunner().invoke(main, ["fuzz", *flags, "-o", str(tmp_path)])
    assert result.exit_code == 1 and "hlocc and the evaluator differ" in result.stdout
    [saved] = tmp_path.glob("*.hlo")
    lines = saved.read_text().splitlines()
    assert sum(" = " in line for line in lines) <= 4
    [command] = [line.split()[2:] for line in lines if line.startswith("// hlocc run")]
    assert "check passed" in CliRunner().invoke(main, command).stdout


def test_the_parser_is_fuzzed_too(tmp_path):
    result = CliRunner().invoke(main, ["fuzz", "--parser", "--count", "200", "-o", str(tmp_path)])
    assert result.exit_code == 0 and result.stdout.endswith("refused, 0 failed\n")
