import os
import shutil

import gin
import pytest

from metrpo_tf import process

process.configure_tensorflow_logging()
# Compiling takes most of the tests' time, and this shortens it. One example runs without it.
os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=1"
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # One core per worker, so that their thread pools do not contend.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])

import tensorflow as tf  # noqa: E402

from metrpo_tf.config.registry import register_configurables  # noqa: E402

# A second logical device for placement tests. This must precede TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
register_configurables()


def pytest_collection_modifyitems(items):
    for item in items:
        if "completed_run" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def clear_gin_config():
    gin.clear_config()


@pytest.fixture(scope="session")
def completed_run(tmp_path_factory):
    """The directory of an uninterrupted `metrpo train`, and its `CompletedProcess`."""
    import launching

    root = tmp_path_factory.mktemp("runs") / "a run"
    # Later commands with the same configuration load its compiled programs from this cache.
    cache_flag = f"--tf_xla_persistent_cache_directory={root.parent / 'cache'}"
    launching.ENVIRONMENT_VARIABLES["TF_XLA_FLAGS"] = cache_flag
    dump_flags = f"--xla_dump_to={root.parent / 'programs'} --xla_dump_hlo_as_text"
    return root, launching.run_command(
        *launching.build_train_command(root), XLA_FLAGS=f"{os.environ['XLA_FLAGS']} {dump_flags}"
    )


@pytest.fixture
def run_copy(completed_run, tmp_path):
    """A copy of the directory of `completed_run`, which a test may modify."""
    return shutil.copytree(completed_run[0], tmp_path / "copy")


@pytest.fixture
def inject_fault(monkeypatch):
    """Sets the fault of `FaultInjection-v0` in this process, and resets its step count."""
    from systems import FaultInjectionEnv

    def set_fault(fault):
        monkeypatch.setenv("FAULT", fault)
        FaultInjectionEnv.steps = 0

    return set_fault
