"""Migrations from earlier run formats, and the rejection of newer ones."""

import json
from pathlib import Path

import numpy as np
import pytest

from metrpo_tf.storage.manifest import RunManifest
from metrpo_tf.storage.migrations import (
    FORMAT,
    UnsupportedFormat,
    upgrade_checkpoint,
    upgrade_settings,
)

PATH = Path("checkpoints/1.npz")


@pytest.mark.parametrize(
    ("stored_key", "expected_key"),
    [
        ("policy/normalizer/heard", "policy/normalizer/column_mask"),
        ("estimator/ends", "estimator/final_states"),
        ("estimator/going", "estimator/continuation_mask"),
        ("safe_start/dither_share", "safe_start/dither_fraction"),
        ("safe_start/known", "safe_start/state_bounds"),
        ("safe_start/unit", "safe_start/reward_scale"),
        ("trials/deployed_return", "deployment/reference_return"),
        ("trials/nominee", "deployment/candidate"),
        ("trials/waiting", "deployment/is_pending"),
        ("policy/deployed", "policy/deployed"),
        ("optimizer/estimator/ends", "optimizer/estimator/ends"),
    ],
)
def test_format_1_checkpoint_key_is_upgraded(stored_key, expected_key):
    value = np.arange(3)
    arrays = {stored_key: value}  # Format 1 has no `format` entry.
    upgraded = upgrade_checkpoint(arrays, PATH)
    assert list(upgraded) == [expected_key]
    assert upgraded[expected_key] is value
    assert list(arrays) == [stored_key]


def test_current_format_keys_are_not_renamed():
    arrays = {"format": np.array(FORMAT), "estimator/ends": np.arange(3)}
    assert list(upgrade_checkpoint(arrays, PATH)) == ["estimator/ends"]


def test_newer_checkpoint_format_is_rejected():
    with pytest.raises(UnsupportedFormat, match=rf"1\.npz.*format {FORMAT + 1}"):
        upgrade_checkpoint({"format": np.array(FORMAT + 1)}, PATH)


def test_newer_manifest_format_is_rejected(tmp_path):
    manifest = RunManifest(tmp_path)
    manifest.path.parent.mkdir()
    manifest.path.write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UnsupportedFormat, match=f"format {FORMAT + 1}"):
        manifest.read()


def test_manifest_records_current_format(tmp_path):
    RunManifest(tmp_path).write({"real_steps": 5})
    assert RunManifest(tmp_path).read() == {"format": FORMAT, "real_steps": 5}


# Stored and current settings that differ only in how format 1 recorded them.
EQUIVALENT_SETTINGS = [
    pytest.param({"Task.arguments": "<low=inf>"}, {"Task.arguments": "{'low': inf}"}, id="inf"),
    pytest.param({}, {"controller.model": "<Model>"}, id="user_object"),
    pytest.param({}, {"controller.limit": "inf"}, id="user_inf"),
]


@pytest.mark.parametrize(("stored", "current"), EQUIVALENT_SETTINGS)
def test_format_1_settings_are_upgraded(stored, current):
    assert upgrade_settings(stored, 1, current) == current


@pytest.mark.parametrize(("stored", "current"), EQUIVALENT_SETTINGS)
def test_format_2_settings_are_not_upgraded(stored, current):
    assert upgrade_settings(stored, 2, current) == stored


@pytest.mark.parametrize(
    ("stored", "current"),
    [
        ({"TRPO.max_kl": "0.01"}, {"TRPO.max_kl": "inf"}),
        ({"Task.reward": "<first>"}, {"Task.reward": "<second>"}),
        ({}, {"Task.reward": "<reward>"}),
    ],
)
def test_settings_upgrade_preserves_real_changes(stored, current):
    assert upgrade_settings(stored, 1, current) == stored
