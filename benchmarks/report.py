"""Write the table and the plot of docs/performance.md from benchmarks/results/."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]


def ratio(value, goal):
    """Cases whose goal bounds a slow-down read better as our cost over the peer's."""
    if goal < 1:
        return f"{1 / value:.2f}x the time"
    return f"{value:.2f}x" if value < 10 else f"{value:,.0f}x"


def table(reports):
    lines = [["Case", "Peer", *(f"JAX {report['jax']}" for report in reports)]]
    lines.append(["---"] * len(lines[0]))
    for rows in zip(*(report["results"] for report in reports), strict=True):
        goal = rows[0]["goal"]
        cells = [ratio(row["ratio"], goal) for row in rows]
        lines.append([rows[0]["case"], rows[0]["peer"], *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(reports, path):
    figure, axes = plt.subplots(figsize=(8, 9), layout="constrained")
    for number, report in enumerate(reports):
        rows = [
            row for row in report["results"] if row["goal"] >= 1 and "memory" not in row["case"]
        ]
        places = [i + 0.8 * (number + 0.5) / len(reports) - 0.4 for i in range(len(rows))]
        widths = [row["ratio"] - 1 for row in rows]
        bars = axes.barh(places, widths, 0.8 / len(reports), left=1, label=f"JAX {report['jax']}")
        axes.bar_label(bars, [ratio(row["ratio"], 1) for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["case"].replace("`", "") for row in rows])
    axes.set(xscale="log", xlabel="times faster than the peer")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    files = sorted((ROOT / "benchmarks/results").glob("*.json"))
    reports = [json.loads(file.read_text()) for file in files]
    page = ROOT / "docs/performance.md"
    page.write_text(
        re.sub(r"\| Case \|.*?\n\n", table(reports) + "\n\n", page.read_text(), count=1, flags=re.S)
    )
    plot(reports, ROOT / "docs/performance.png")


if __name__ == "__main__":
    main()
