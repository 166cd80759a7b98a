"""Times ndsparse beside its peers, on the same work in one run.

A benchmark lists `Row`s and hands them to `run`. Each column's whole result is compared with the
first peer's, and one that differs is marked WRONG, with its relative error. Otherwise the cell is
the median in ms. `lead` is the fastest peer's time over ndsparse's.
"""

import argparse
import gc
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import compare
import jax
import numpy as np
import peers
import report
from resident import peak_bytes
from tqdm import tqdm


@dataclass
class Row:
    """One piece of work. Listing a row should cost nothing: makers and measures do the building.

    Attributes:
        group: rows of one group share a geometric mean.
        makers: by library, a function that prepares operands and returns the call to time, or
            something false where the library cannot take part. "ndsparse" is ours, and longer
            names that start with it are further columns rather than rivals.
        expected: gives the right result; without it, the first maker is believed.
        tolerance: for `compare.error`.
        judged: turns a result into what is compared, outside the timing.
        warm_ups: calls before the one that is checked.
        compulsory_bytes: gives the size of operands and result, for the share of the roofline.
    """

    operation: str
    workload: str
    makers: Mapping[str, Any]
    group: str = ""
    variant: str = ""
    expected: Callable[[], Any] | None = None
    tolerance: float = 1e-3
    judged: Callable[[Any], Any] = lambda result: result
    warm_ups: int = 0
    compulsory_bytes: Callable[[], int] | None = None

    @property
    def name(self):
        return f"{self.operation} {self.workload} {self.variant}".strip()


def _words(text):
    return [word for word in text.split(",") if word]


def parser(description):
    """The options that every benchmark takes."""
    cli = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = cli.add_argument
    add("--scale", type=float, default=16 if peers.GPU else 1, help="multiplies the entry count")
    add("--seed", type=int, default=0)
    add("--only", type=_words, default=[], help="regular expressions for row names, with commas")
    add("--skip", type=_words, default=[], help="columns to leave out, with commas")
    add("--rounds", type=int, default=1, help="keep each column's best of so many medians")
    add("--bandwidth", type=float, help="of memory in GB/s, for the share of the roofline")
    add("--scratch", action="store_true", help="measure ndsparse's temporary memory")
    add("--json", type=Path, help="write the results here, after every row")
    add("--plot", type=Path, help="draw the leads into this image")
    add("--need", type=float, help="fail if the mean lead is lower, or any row is under 1")
    return cli


def select(rows, options):
    return [row for row in rows if any(re.search(word, row.name) for word in options.only or [""])]


def median_ms(call):
    time.sleep(0 if peers.GPU else 0.25)  # let the previous peer's spinning threads go idle
    peers.wait(call())
    start = time.perf_counter()
    peers.wait(call())
    once = time.perf_counter() - start
    if once > 0.5:
        return once * 1e3
    inner = int(np.clip(0.02 / once, 1, 20))
    laps = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(inner):
            out = call() if peers.GPU else peers.wait(call())
        peers.wait(out)
        laps.append((time.perf_counter() - start) / inner)
    return float(np.median(laps)) * 1e3


def scratch_share(call):
    """Temporary memory over the size of the arguments: XLA's, or on Linux CPUs the process's."""
    size = lambda tree: sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
    scratch = call.function.lower(*call.args).compile().memory_analysis().temp_size_in_bytes
    if not peers.GPU and platform.libc_ver()[0] == "glibc":
        gc.collect()
        result, peak = peak_bytes(lambda: peers.wait(call()))
        scratch = max(scratch, peak - size(result))
    return scratch / size(call.args)


def measure(row, options):
    cells, errors = {}, {}
    expected = row.expected and compare.arrays(row.expected())
    record = {"name": row.name, "group": row.group or row.operation, "variant": row.variant}
    for column, make in row.makers.items():
        if not make or column in options.skip:
            continue
        try:
            call = make()
            # The last call is checked, since one that repeats can change its route.
            for _ in range(row.warm_ups):
                peers.wait(call())
            got = compare.arrays(row.judged(peers.wait(call())))
            errors[column] = compare.error(got, expected) if expected else 0.0
            expected, got = expected or got, None
            if errors[column] <= row.tolerance:
                cells[column] = min(median_ms(call) for _ in range(options.rounds))
            else:
                cells[column] = f"WRONG({errors[column]:.0e})"
            if options.scratch and column == report.OURS and isinstance(call, peers.Jitted):
                record["scratch"] = scratch_share(call)
        except Exception as error:
            cells[column] = type(error).__name__
            if column.startswith(report.OURS):
                tqdm.write(f"{row.name}, {column}: {error}", sys.stderr)
        call = None
        peers.release_memory()
    ours = cells.get(report.OURS)
    if options.bandwidth and row.compulsory_bytes and isinstance(ours, float):
        record["roofline"] = row.compulsory_bytes() / (options.bandwidth * 1e6) / ours
    return {**record, "ms": cells, "errors": errors, "lead": report.lead(cells)}


def hardware():
    if peers.GPU:
        return jax.devices()[0].device_kind
    if sys.platform != "linux":
        return f"{platform.processor()}, {os.cpu_count()} cores"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def run(rows, options):
    """Measure and print the selected rows, then write whatever the options ask for."""
    records = []
    results = {"hardware": hardware(), "versions": peers.versions(), "rows": records}
    print(
        f"# {results['hardware']}", *(f"{k} {v}" for k, v in results["versions"].items()), sep="; "
    )
    progress = tqdm(select(rows, options), unit="row", leave=False, disable=None)
    for row in progress:
        progress.set_description(row.name)
        records.append(measure(row, options))
        progress.write(report.line(records[-1]))
        sys.stdout.flush()
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    print(report.summary(records))
    if options.plot:
        report.plot(results, options.plot)
    if options.need:
        leads = [record["lead"] for record in records if record["lead"] is not None]
        sys.exit(not leads or min(leads) < 1 or report.geometric_mean(leads) < options.need)
