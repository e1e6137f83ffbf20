"""A run directory may come from an untrusted source, so its Python files are never imported."""

import pytest
from launching import METRPO, copy_stored_run, run_command

from metrpo_tf.import_guard import UntrustedImport
from metrpo_tf.training.evaluation import evaluate

MODULE_SOURCE = "import pathlib; pathlib.Path(__file__).with_name('imported').touch()"


@pytest.fixture
def root(tmp_path):
    """A run directory with a module `plant`, which creates the file `imported` on import."""
    root = copy_stored_run("format-1-model-free", tmp_path).rename(tmp_path / "received")
    (root / "plant.py").write_text(MODULE_SOURCE)
    return root


def append_config_line(root, line):
    with (root / "config.gin").open("a") as file:
        file.write(f"\n{line}\n")


@pytest.mark.slow
def test_command_does_not_import_from_run_in_working_directory(root, monkeypatch):
    append_config_line(root, "import plant")
    monkeypatch.chdir(root)
    result = run_command(METRPO, "evaluate", "--root_dir=.")
    assert result.returncode == 1
    assert str(root / "plant.py") in result.stderr
    assert not (root / "imported").exists()


@pytest.mark.slow
@pytest.mark.parametrize("line", ["import received.plant", "Task.env = 'received.plant:Plant-v0'"])
def test_run_is_not_imported_as_package(root, monkeypatch, line):
    append_config_line(root, line)
    (root / "checkpoints/run.json").unlink()  # `evaluate` does not need the manifest.
    monkeypatch.syspath_prepend(root.parent)
    with pytest.raises(UntrustedImport, match=r"received/plant\.py"):
        evaluate(root)
    assert not (root / "imported").exists()
