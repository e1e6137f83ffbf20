"""Parsing gin files, presets and bindings."""

import math

import gin
import pytest

from metrpo_tf.config import parsing, preset_files
from metrpo_tf.config.synonyms import SYNONYMS
from metrpo_tf.errors import UserError
from metrpo_tf.settings import SETTINGS


def test_later_sources_take_precedence(tmp_path):
    (tmp_path / "a.gin").write_text("TRPO.cg_steps = 1\nTRPO.damping = 0\nTask.env = 'A'")
    (tmp_path / "b.gin").write_text("TRPO.cg_steps = 2")
    bindings = ["TRPO.damping = 1", "TRPO.damping = 2", "Agent.seed = 3"]
    overrides = {"Agent.seed": 4, "Task.env": None}
    parsing.configure([tmp_path / "a.gin", tmp_path / "b.gin"], bindings, overrides)
    names = "TRPO.cg_steps", "TRPO.damping", "Agent.seed", "Task.env"
    assert [gin.query_parameter(name) for name in names] == [2, 2, 4, "A"]


def test_include_is_relative_to_including_file(tmp_path, monkeypatch):
    (directory := tmp_path / "my configs").mkdir()
    (directory / "base.gin").write_text("include 'paper/ant.gin'\nKL = 0.5\nTRPO.cg_steps = 1")
    (directory / "top.gin").write_text("include 'base.gin'\nTRPO.max_kl = %KL\nTRPO.cg_steps = 2")
    (tmp_path / "base.gin").write_text("TRPO.backtracks = 99")
    monkeypatch.chdir(tmp_path)
    parsing.configure(["my configs/top.gin"])
    bindings = gin.get_bindings("TRPO")
    assert [bindings[name] for name in ("max_kl", "cg_steps", "backtracks")] == [0.5, 2, 15]
    assert gin.query_parameter("Task.env") == "metrpo_tf:metrpo/Ant-v0"


def test_windows_encoded_file_is_parsed(tmp_path):
    text = "# Δθ, café\r\nTRPO:\r\n  max_kl = 0.5\r\n  cg_steps = 2\r\n"
    (tmp_path / "windows.gin").write_bytes(text.encode("utf-8-sig"))
    parsing.configure([tmp_path / "windows.gin"])
    assert gin.get_bindings("TRPO") == {"max_kl": 0.5, "cg_steps": 2}


@pytest.mark.parametrize("preset", preset_files.list_presets())
def test_preset_parses(preset):
    parsing.configure([preset])
    assert parsing.parse_settings(gin.config_str())


def test_every_preset_has_summary():
    summaries = {name: preset_files.read_summary(name) for name in preset_files.list_presets()}
    assert [name for name, summary in summaries.items() if not summary.endswith(".")] == []


def test_only_unused_user_settings_are_reported():
    names = parsing.configure(["paper/ant.gin"], ["Critic.steps = 1", "max_kl = 1"])
    warnings = parsing.describe_unused_settings(names)
    assert sorted(warning.split()[0] for warning in warnings) == ["Critic.steps", "max_kl"]


def test_unused_macro_suggests_setting():
    (warning,) = parsing.describe_unused_settings(parsing.configure([], ["max_kl = 1"]))
    assert "TRPO.max_kl" in warning


def reload_config():
    text = gin.config_str()
    gin.clear_config()
    gin.parse_config(text)


def test_serialization_preserves_infinity():
    parsing.configure([], ["Task.arguments = {'z': (-1e999, 1e999)}"])
    reload_config()
    assert gin.query_parameter("Task.arguments") == {"z": (-math.inf, math.inf)}


def test_serialization_preserves_key_order():
    parsing.configure([], ["A = [{'z': 1, 'a': 2}]"])
    reload_config()
    assert list(gin.query_parameter("%A")[0]) == ["z", "a"]


def test_oversized_file_is_rejected(tmp_path):
    (tmp_path / "big.gin").write_text("#" * 1_000_001)
    with pytest.raises(UserError, match=r"big\.gin.*1,000,000"):
        parsing.configure([tmp_path / "big.gin"])


def test_circular_include_is_rejected(tmp_path):
    (tmp_path / "a.gin").write_text("include 'b.gin'")
    (tmp_path / "b.gin").write_text("include 'a.gin'")
    with pytest.raises(UserError, match=r"a\.gin.*b\.gin"):
        parsing.configure([tmp_path / "a.gin"])


@pytest.mark.parametrize(
    ("unknown_name", "expected"),
    [
        ("TRPO.gamma", "SinglePath.discount"),
        ("Run.total_timesteps", "Run.real_steps"),
        ("Agent.ensemble_size", "Ensemble.members"),
    ],
)
def test_synonym_suggests_setting(unknown_name, expected):
    with pytest.raises(UserError, match=expected):
        parsing.configure([], [f"{unknown_name} = 1"])


def test_every_synonym_maps_to_setting():
    assert {*SYNONYMS.values()} <= {*SETTINGS}


@pytest.mark.parametrize(
    ("bindings", "expected_max_noise"), [([], 50), (["Collector.max_noise = None"], None)]
)
def test_complete_configuration_keeps_stored_safety_limits(tmp_path, bindings, expected_max_noise):
    stored = "LIMIT = 50\nCollector.max_noise = %LIMIT\nTask.reward = @removed_function\n"
    stored += "Columns.valid_ranges = {'level': (0, 1e999)}\nTRPO.cg_steps = 1"
    (tmp_path / "config.gin").write_text(stored)
    sources = parsing.ConfigSources(["fast/pendulum.gin"], bindings, {})
    parsing.configure_over_base(tmp_path / "config.gin", sources)
    assert gin.query_parameter("Collector.max_noise") == expected_max_noise
    assert gin.query_parameter("Columns.valid_ranges") == {"level": (0, math.inf)}
    assert "cg_steps" not in gin.get_bindings("TRPO")
