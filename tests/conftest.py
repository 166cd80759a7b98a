import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

import ndsparse
from ndsparse._run import replay, route

# These save over a quarter of the time, all of it in compiling. Newer jax lacks the first. XLA
# reads them when its back end starts, and child processes inherit them.
if jax.__version_info__ < (0, 11):
    _QUICK = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{_QUICK} {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Compiling dominates these tests, and their arrays are too small to need optimised code.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
# Tracing makes so many objects that the default would spend much of the time collecting.
gc.set_threshold(100_000)

_SEEDED = {
    "deadline": None,
    "derandomize": True,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("quick", max_examples=25, **_SEEDED)
hypothesis.settings.register_profile(
    "long", max_examples=int(os.environ.get("NDSPARSE_EXAMPLES", 2000)), **_SEEDED
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "jax_facing: leans on the workings of JAX, so CI also runs it on the oldest jax, as it "
        "does all of tests/core, tests/interop, tests/jax_facing and tests/project",
    )


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=1, help="of each kind of corrupt buffer")


@pytest.fixture(params=["auto", "portable"])
def backend(request):
    with ndsparse.backend(request.param):
        yield request.param


@pytest.fixture(params=[ndsparse.BCOO, ndsparse.BCSR], ids=["bcoo", "bcsr"])
def cls(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def implicit_ranks():
    """For tests whose own dense code broadcasts as users' code does."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True)
def compiled_on_a_gpu():
    """Small calls would otherwise run on the host, and leave the GPU's kernels untested."""
    with route.forced(None if jax.default_backend() == "cpu" else "compiled"):
        yield


@pytest.fixture(autouse=True)
def no_earlier_calls():
    """The route of an eager call follows from the calls before it, which other tests made."""
    route._history_of.cache_clear()
    replay._calls_with.cache_clear()
