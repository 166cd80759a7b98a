"""Kills a save before each of its steps in turn, and keeps what each kill leaves.

python killed_saves.py FOLDER

FOLDER/<case>/start holds the earlier content, and <case>/0, <case>/1 and so on get copies of it
on which a forked process is killed. The last is that of a save that ran to its end. The many
steps that only build or remove a temporary Zarr store count as one.
"""

import io
import itertools
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import ndsparse as nd
from ndsparse._interop.files import replacing

OLD = np.float32([[1, 0, 2], [0, 0, 3]])
NEW = np.float32([[0, 4, 0], [5, 6, 0]])
# The file, the shape of the arrays, and the options of `save`.
CASES = {
    **{kind: (f"a.{kind}", (2, 3), {}) for kind in ("npz", "mtx.gz", "tns", "h5", "zarr")},
    "h5 append": ("a.h5", (2, 3), {"append": True}),
    "h5 layer": ("a.h5", (2, 3), {"layer": "X"}),
    "zarr append": ("a.zarr", (2, 3), {"append": True}),
    "zarr append of a vector": ("a.zarr", (6,), {"append": True}),
    "zarr layer without exchange": ("a.zarr", (2, 3), {"layer": "X"}),
}
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "ctypes.dlopen"}


def die_at(step, path):
    steps = itertools.count()

    def advance():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, arguments):
        if event == "os.rename":
            is_seen = ".partial/tmp" not in os.fspath(arguments[1])
        else:
            is_seen = event == "ctypes.dlopen" or str(arguments[:1]).count("lock") > 0
        if event in CHANGES and is_seen:
            advance()

    def on_call(frame, event, function):
        if event == "c_call" and isinstance(getattr(function, "__self__", 0), io.BufferedRandom):
            # Or the kill would take the earlier writes with it.
            function.__self__.closed or function.__self__.flush()
            if function.__name__ in ("write", "truncate", "__exit__"):
                advance()

    sys.addaudithook(on_event)
    if path.suffix != ".zarr":
        sys.setprofile(on_call)


def main(folder):
    warnings.filterwarnings("ignore", ".*fork")
    # A forked process has none of XLA's threads.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    for case, (name, shape, options) in CASES.items():
        old, new = (nd.asarray(x.reshape(shape)) for x in (OLD, NEW))
        (start := folder / case / "start").mkdir(parents=True)
        nd.save(start / name, old, **options)
        for step in itertools.count():
            path = shutil.copytree(start, folder / case / str(step)) / name
            if not (child := os.fork()):
                signal.alarm(60)
                if "without exchange" in case:
                    replacing._exchange = lambda *_: False
                die_at(step, path)
                nd.save(path, new, **options)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status == 0:
                break
            assert status == -signal.SIGKILL, (case, step, status)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
