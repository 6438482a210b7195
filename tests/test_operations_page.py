import runpy

from support import ROOT


def test_the_page_of_operations_is_current():
    page = runpy.run_path(str(ROOT / "tools/list_operations.py"))["page"]()
    assert (ROOT / "docs/operations.md").read_text() == page, "run python tools/list_operations.py > docs/operations.md"
