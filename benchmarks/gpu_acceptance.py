"""Check the cuda target on a real GPU: its results, and its speed beside XLA:GPU against the aims in docs/gpu.md."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"
CONFORMANCE, COMPARE = SHARED / "conformance" / "run.py", SHARED / "bench" / "compare.py"
GROUP_AIMS = {"": 2.0, "loops": 5.0, "fusion": 1.3, "indexing": 1.0, "contraction": 1.0, "models": 1.0}
WORST_AIM, COMPILE_AIM, MAX_RATIO = 0.8, 2.0, 20.0
UNREPEATABLE_IN_XLA = ("indexing/embedding_grad", "indexing/message_passing")  # XLA adds with atomics


def mean_ratio(rows: list[dict], measure: str) -> float:
    return statistics.geometric_mean(min(row[f"xla_{measure}"] / row[measure], MAX_RATIO) for row in rows)


def speed_misses(rows: list[dict]) -> list[str]:
    if wrong := [f"{row['name']}: {row['wrong']}" for row in rows if row["wrong"]]:
        return wrong
    figures = [("compile", mean_ratio(rows, "compile"), COMPILE_AIM)]
    for group, aim in GROUP_AIMS.items():
        figures.append((group or "all", mean_ratio([x for x in rows if x["name"].startswith(group)], "run"), aim))
    figures += [(x["name"], mean_ratio([x], "run"), WORST_AIM) for x in rows if x["name"] not in UNREPEATABLE_IN_XLA]
    return [f"{name}: {ratio:.2f}x, and the aim is {aim}x" for name, ratio, aim in figures if ratio < aim]


def main() -> int:
    if not SHARED.is_dir():
        sys.exit(f"the conformance cases and the comparison are not in {SHARED}")
    misses = []
    if subprocess.run([sys.executable, CONFORMANCE, "--target", "cuda"]).returncode:
        misses.append("some conformance cases failed")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "rows.json"
        subprocess.run([sys.executable, COMPARE, "--target", "cuda", "--scale", "32", "--json", report])
        misses += speed_misses(json.loads(report.read_text())) if report.exists() else ["the comparison did not finish"]
    print("\n".join(misses) or "every aim is met")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
