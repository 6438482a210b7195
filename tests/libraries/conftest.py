"""Building libraries through the command line, in a folder of their own."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from hlocc.cli.main import main


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CC", raising=False)

    def run(text, output, *flags, status=0):
        Path("model.hlo").write_text(text)
        result = CliRunner().invoke(main, ["build", "model.hlo", "-o", output, *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run
