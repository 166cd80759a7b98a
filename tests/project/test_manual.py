"""Every code sample in the manual, every docstring example and every example script runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import pytest
from real_data import samples

import ndsparse

ROOT = Path(__file__).parents[2]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
read = lambda path: path.read_text(encoding="utf-8")
PAGES = [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SAMPLE.search(read(p))]
RELEASED_PAGES = dict(
    page.split("\n", 1)
    for page in read(ROOT / "tests/fixtures/ae8d494/samples.txt").split("\n## ")[1:]
)
SCRIPTS = [p for p in sorted(ROOT.glob("examples/*.py")) if "__main__" in read(p)]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(ndsparse.__path__, "ndsparse.")
    if (source := ROOT.joinpath(*module.name.split(".")).with_suffix(".py")).exists()
    and ">>>" in read(source)
]


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch, implicit_ranks):
    monkeypatch.chdir(tmp_path)
    x64 = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", x64)


def run_or_skip(run):
    try:
        return run()
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "sparse"):
            raise
        pytest.skip(f"needs {error.name}")
    except ImportError as error:
        # Flax reaches into JAX, so it may not import until it has caught up with the newest one.
        if "flax" not in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts:
            raise
        pytest.skip(f"Flax does not import with this jax: {error}")


def code_of(text):
    return "\n".join(SAMPLE.findall(text))


def run_code(code, name):
    run_or_skip(lambda: exec(compile(code, name, "exec"), {"__name__": "sample"}))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_samples(page):
    run_code(code_of(read(page)), page)


CHANGED_SINCE_RELEASE = [
    name
    for name, text in RELEASED_PAGES.items()
    if code_of(text) not in [code_of(read(page)) for page in PAGES]
]


@pytest.mark.parametrize("name", CHANGED_SINCE_RELEASE)
def test_released_code_samples(name):
    run_code(code_of(RELEASED_PAGES[name]), name)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    usual = {"jax": jax, "jnp": jax.numpy, "np": np, "ndsparse": ndsparse}
    assert doctest.testmod(importlib.import_module(name), extraglobs=usual).failed == 0


def run_example(name, *arguments, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_examples_run_on_their_defaults(script, monkeypatch, capsys):
    output = run_example(script.name, monkeypatch=monkeypatch, capsys=capsys)
    assert output and not re.search(r"\bnan\b", output)
    assert all(float(x) > 0.5 for x in re.findall(r"accuracy:? (\d\.\d+)", output)[-1:])


@pytest.mark.parametrize("folder", samples("graphs/MUTAG"))
def test_sparse_and_dense_networks_agree_on_real_graphs(folder, monkeypatch, capsys):
    arguments = ("graph_classification.py", "--data", folder, "--steps", 20)
    output = run_example(*arguments, monkeypatch=monkeypatch, capsys=capsys)
    sparse, dense = map(float, re.findall(r"accuracy (\S+)", output))
    assert sparse > 0.6 and abs(sparse - dense) < 0.06


def test_a_cp_decomposition_finds_planted_blocks(monkeypatch, capsys):
    output = run_example("cp_decomposition.py", monkeypatch=monkeypatch, capsys=capsys)
    assert 90 < float(re.findall(r"explains (\S+)%", output)[-1]) <= 100.1
