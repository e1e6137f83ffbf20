"""Exports one of a run's policies to a versioned directory for serving."""

import contextlib
import io
import json
import shutil
import textwrap
from pathlib import Path

from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.serving.policy_description import PolicySpec
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.manifest import RunManifest
from metrpo_tf.storage.policy_versions import DESCRIPTION_PATH, LITERT_FILENAME, PolicyVersions


def export_policy(
    root_dir: str | Path, out: str | Path, which: str = "last", litert: bool = False
) -> Path:
    """Exports a run's policy as the next numbered version in `out`, and returns its directory.

    Args:
        root_dir: The run directory.
        out: The output directory, in TensorFlow Serving's layout.
        which: "last" for the newest policy, or "best" for the highest evaluation return.
        litert: If True, also writes a LiteRT file into the version's directory.
    """
    import tensorflow as tf

    from metrpo_tf.serving.guard import save_with_valid_range

    root_dir, out = Path(root_dir).expanduser(), Path(out).expanduser()
    policies = PolicyVersions.from_run(root_dir)
    policies.select_version(which)  # Raises before `out` is created if there is no such policy.
    for path in out.resolve(), *out.resolve().parents:
        if path.name in ("policy", "checkpoints") and (path.parent / "config.gin").exists():
            raise UserError(f"--out={out} must be outside {path}, whose files training deletes.")
    manifest = RunManifest(root_dir)
    run_ranges = manifest.read().get("valid_ranges", {}) if manifest.path.exists() else None

    def copy_policy(source: Path) -> Path:
        shutil.rmtree(temporary_path, ignore_errors=True)
        shutil.copytree(source, temporary_path, copy_function=shutil.copyfile)
        with atomic_io.wrap_read_errors(source), tf.device("CPU:0"):
            model = tf.saved_model.load(str(temporary_path))  # Also detects corrupt files.
            description = atomic_io.read_json(temporary_path / DESCRIPTION_PATH)
            # `Columns.valid_ranges` may have changed since the policy was saved.
            policy_ranges = description["observation"].get("valid_ranges")
            valid_ranges = (policy_ranges or {}) if run_ranges is None else run_ranges
        if valid_ranges != policy_ranges:
            description["observation"]["valid_ranges"] = valid_ranges
            save_with_valid_range(model, PolicySpec(description), temporary_path)
            (temporary_path / DESCRIPTION_PATH).write_text(
                json.dumps(description), encoding="utf-8"
            )
        return source

    version_path = out / str(PolicyVersions(out).get_last_number() + 1)
    with atomic_io.write_atomically(version_path) as temporary_path:
        source = policies.read(which, copy_policy)
        description = atomic_io.read_json(temporary_path / DESCRIPTION_PATH)
        _check_same_interface(out, PolicySpec(description))
        if litert:
            with contextlib.redirect_stdout(io.StringIO()):
                converter = tf.lite.TFLiteConverter.from_saved_model(str(temporary_path))
                converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
                (temporary_path / LITERT_FILENAME).write_bytes(converter.convert())

    eval_return = description["eval_return"]
    evaluation = "not evaluated" if eval_return is None else f"evaluation return {eval_return:.6g}"
    logger.info(f"Policy: {source} ({description['real_steps']} real steps, {evaluation})")
    logger.info(f"Exported: {version_path / LITERT_FILENAME if litert else version_path}")
    return version_path


def _check_same_interface(out: Path, spec: PolicySpec) -> None:
    """Raises `UserError` if the interface of `spec` differs from the last version's in `out`.

    A model server loads a new version automatically, but its clients do not change with it.
    """
    paths = atomic_io.list_numbered(out).values()
    if not (versions := [path for path in paths if (path / "saved_model.pb").exists()]):
        return
    previous = PolicySpec(atomic_io.read_json(versions[-1] / DESCRIPTION_PATH)).interface
    for name, value in spec.interface.items():
        if value != previous.get(name):
            change = textwrap.shorten(f"{name} {value} instead of {previous.get(name)}", 1000)
            raise UserError(
                f"The policy is incompatible with the previous version {versions[-1]}: it has "
                f"{change}. Use a different --out."
            )
