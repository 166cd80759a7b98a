"""Turns benchmark results into text, Markdown tables and plots.

usage: report.py RESULTS.json ... [--plot FILE.png]
"""

import argparse
import json
import statistics
from pathlib import Path

OURS = "ndsparse"
OURS_BCOO = "ndsparse_bcoo"


def geometric_mean(values):
    return statistics.geometric_mean(values) if all(values) else 0.0


def best_peer(cells):
    """The fastest rival's name and time, or None."""
    rivals = {k: t for k, t in cells.items() if isinstance(t, float) and not k.startswith(OURS)}
    return min(rivals.items(), key=lambda item: item[1], default=None)


def lead(cells):
    """Zero if ndsparse failed, and None if there is nothing to compare."""
    if OURS in cells and not isinstance(cells[OURS], float):
        return 0.0
    best = best_peer(cells)
    return best[1] / cells[OURS] if best and OURS in cells else None


def _time(cell):
    return f"{cell:.3f}" if isinstance(cell, float) else cell


def _measures(record):
    formats = {"lead": ".2f", "roofline": ".0%", "scratch": ".0%"}
    return {k: format(record[k], f) for k, f in formats.items() if record.get(k) is not None}


def line(record):
    fields = {column: _time(cell) for column, cell in record["ms"].items()} | _measures(record)
    return f"{record['name']:30} " + "  ".join(f"{k}={v}" for k, v in fields.items())


def _by_group(records):
    groups = {}
    for record in records:
        if record["lead"] is not None:
            groups.setdefault(f"{record['group']} {record['variant']}".strip(), []).append(record)
    return groups


def summary(records):
    lines = []
    for group, members in _by_group(records).items():
        leads = [record["lead"] for record in members]
        text = (
            f"# {group}: lead {geometric_mean(leads):.2f}, worst {min(leads):.2f} of {len(leads)}"
        )
        pairs = [(record["ms"].get(OURS_BCOO), record["ms"][OURS]) for record in members]
        if ratios := [a / b for a, b in pairs if isinstance(a, float) and isinstance(b, float)]:
            text += f"; BCOO over BCSR {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
        lines.append(text)
    return "\n".join(lines)


def markdown(records):
    rows = []
    for record in records:
        best = best_peer(record["ms"])
        ours = {f"{k}, ms": _time(t) for k, t in record["ms"].items() if k.startswith(OURS)}
        peer = f"{_time(best[1])} ({best[0]})" if best else ""
        rows.append({"row": record["name"], "best peer, ms": peer, **ours, **_measures(record)})
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def plot(results, path):
    """A bar for each group's geometric mean, with a dot for each of its rows."""
    from matplotlib.figure import Figure

    groups = dict(sorted(_by_group(results["rows"]).items(), key=lambda g: g[1][0]["group"]))
    figure = Figure(figsize=(7, 1.1 + 0.26 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for position, members in enumerate(groups.values()):
        leads = [record["lead"] for record in members]
        mean = geometric_mean(leads)
        axes.barh(position, mean - 1, 0.7, left=1, color="#9cc3e6")
        axes.plot(leads, [position] * len(leads), "o", color="#17436b", markersize=3.5)
        axes.text(1.01, position, f"{mean:.1f}x", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.set_xlabel("lead over the fastest peer (bar: geometric mean, dots: workloads)")
    axes.set_title(results["hardware"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("files", nargs="+", type=Path, help="written by a benchmark's --json")
    cli.add_argument("--plot", type=Path)
    options = cli.parse_args()
    runs = [json.loads(file.read_text()) for file in options.files]
    records = [record for run in runs for record in run["rows"]]
    print(markdown(records), summary(records), sep="\n\n")
    if options.plot:
        plot({**runs[0], "rows": records}, options.plot)


if __name__ == "__main__":
    main()
