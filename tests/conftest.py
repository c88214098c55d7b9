import gc
import os

# Before JAX starts a back end. Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the suite's time goes to compiling small programs. This flag and the limit on tracebacks
# below save over a third of it, and change no result.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would also scan every imported one."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["xla", "pallas", "llvm"])
def route(request):
    if request.param == "llvm" and jax.default_backend() != "cpu":
        pytest.skip("the default device is not a CPU")
    return request.param


@pytest.fixture(scope="module")
def quick_compiler():
    """Skips LLVM's optimizations on a CPU. It is not for a module that measures rounding errors."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def _drop_executables():
    """Each executable holds memory maps, and Linux limits how many a process has."""
    yield
    jax.clear_caches()
