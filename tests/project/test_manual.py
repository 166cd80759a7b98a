"""Every code sample in the manual, every docstring example and every example script runs."""

import ast
import doctest
import importlib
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
SCRIPTS = [p for p in sorted(ROOT.glob("examples/*.py")) if "__main__" in read(p)]
# It has a test of its own, on the same defaults.
SCRIPTS.remove(ROOT / "examples/force_field.py")
CLASSIFIERS = (
    "event_convnet",
    "event_unet",
    "graph_attention",
    "graph_classification",
    "spiking_network",
    "two_processes",
)
MODULES = [p for p in sorted(ROOT.glob("ndsparse/**/*.py")) if ">>>" in read(p)]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_samples(page):
    code = compile("\n".join(SAMPLE.findall(read(page))), page, "exec")
    run_or_skip(lambda: exec(code, {"__name__": "sample"}))


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    usual = {"jax": jax, "jnp": jax.numpy, "np": np, "ndsparse": ndsparse}
    names = vars(importlib.import_module(name)) | usual
    # doctest's own search skips public objects, whose `__module__` is the package.
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for node in ast.walk(ast.parse(read(path))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text, line = ast.get_docstring(node) or "", getattr(node, "lineno", 0)
            runner.run(parser.get_doctest(text, names, name, str(path), line))
    assert (runner.failures, runner.tries) == (0, read(path).count(">>> "))


def run_example(name, *arguments, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_examples_run_on_their_defaults(script, monkeypatch, capsys):
    output = run_example(script.name, monkeypatch=monkeypatch, capsys=capsys)
    assert output and not re.search(r"\bnan\b", output)
    if script.stem in CLASSIFIERS:
        accuracies = re.findall(r"accuracy (\d\.\d+)", output)
        assert accuracies and float(accuracies[-1]) > 0.5, output


@pytest.mark.parametrize("folder", samples("graphs/MUTAG"))
def test_sparse_and_dense_networks_agree_on_real_graphs(folder, monkeypatch, capsys):
    arguments = ("graph_classification.py", "--data", folder, "--steps", 20)
    output = run_example(*arguments, monkeypatch=monkeypatch, capsys=capsys)
    sparse, dense = map(float, re.findall(r"accuracy (\S+)", output))
    assert sparse > 0.6 and abs(sparse - dense) < 0.06


def test_a_cp_decomposition_finds_planted_blocks(monkeypatch, capsys):
    output = run_example("cp_decomposition.py", monkeypatch=monkeypatch, capsys=capsys)
    assert 90 < float(re.findall(r"explains (\S+)%", output)[-1]) <= 100.1


def test_a_force_field_learns_the_liquid(monkeypatch, capsys):
    output = run_example("force_field.py", monkeypatch=monkeypatch, capsys=capsys)
    assert float(re.findall(r"force error (\S+)", output)[0]) < 0.1
    learned, true = map(float, re.findall(r"first shell (\S+) atoms, against (\S+)", output)[0])
    assert abs(learned - true) < 0.3
