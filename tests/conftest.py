import os
from pathlib import Path

import jax
import pytest
from tiny import checkpoint_folder

from headwise.experiments.runs.allocator import collect_garbage_rarely
from headwise.models import HeadwiseError
from headwise.weights.files.hub import locate

collect_garbage_rarely()
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tiny models spend their time compiling. This holds for the commands that tests start, too.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Noting each operation's Python stack in the compiled code, for profilers, takes a seventh of their time.
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# What a command sets. Importing JAX has set 1, which the commands that tests start would inherit and keep.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="use XLA's simpler code generator for CPUs")


def pytest_configure(config):
    # Tests and the commands that they start share one cache of compiled code, which outlasts the run.
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("compiled")))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # This saves a third of a tiny model's time. XLA aborts on a flag that its release does not know.
    if config.getoption("--quick-compile") and jax.__version_info__ < (0, 11):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"


@pytest.fixture(autouse=True)
def _real_models_are_compiled_as_users_compile_them(request):
    real = request.node.get_closest_marker("hub") or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not real)


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("HEADWISE_TEST_DATA"):
        pytest.skip("HEADWISE_TEST_DATA does not name a folder of public test data")
    return Path(os.environ["HEADWISE_TEST_DATA"])


@pytest.fixture(scope="session")
def from_hub():
    """Returns a model's name once its files are in the cache. Without them a test skips, except in CI."""

    def fetch(name, file="model.safetensors"):
        try:
            locate(name).path(file)
        except HeadwiseError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
        return name

    return fetch


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random GQA model with a tokenizer. Tests that change it must copy it first."""
    return checkpoint_folder(tmp_path_factory.mktemp("models") / "tiny", "llama", tokenizer=True)


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
