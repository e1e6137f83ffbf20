import shutil

import pytest
import tensorflow as tf
from launching import EAGER, copy_stored_run
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from metrpo_tf import Learner
from metrpo_tf.device import select_device

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="A GPU is the default.")


@pytest.fixture
def fake_nvidia_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
def test_resumed_run_executes_no_operation_on_default_device(tmp_path):
    unplaced_operations = set()

    def record_unplaced(op_type, inputs, attributes, outputs, op_name=None, graph=None):
        if graph is None and not context.context().device_name:
            unplaced_operations.add(op_type)

    settings = EAGER | {"Agent.device": "CPU:1", "Run.offline_iterations": 3}
    learner = Learner(root_dir=copy_stored_run("format-1-logs", tmp_path), settings=settings)
    op_callbacks.add_op_callback(record_unplaced)
    try:
        learner.train()
        learner.diagnose()
    finally:
        op_callbacks.remove_op_callback(record_unplaced)
    assert unplaced_operations == set()


def test_hidden_gpus_select_cpu_without_warning(fake_nvidia_driver, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device(None) == "CPU:0"
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_driver_without_cuda_libraries_selects_cpu_with_warning(fake_nvidia_driver, capsys):
    assert select_device(None) == "CPU:0"
    reason = "libcuda" if tf.test.is_built_with_cuda() else "no CUDA support"
    assert reason in capsys.readouterr().err
