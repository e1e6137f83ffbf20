import pytest

from metrpo_tf.config import parsing
from metrpo_tf.errors import UserError
from metrpo_tf.sweeps.grid import build_configurations


def build_grid(presets=("fast/ant.gin",), variants=(), vary=(), seeds=(0,), env=None):
    bindings, overrides = ["TRPO.damping = 7"], {"Task.env": env}
    return build_configurations(presets, [], variants, bindings, vary, overrides, seeds)


@pytest.fixture(scope="module")
def configurations():
    return build_grid(
        ["paper/ant.gin", "fast/hopper.gin"],
        ["none", "variants/bptt.gin+variants/model_med.gin"],
        ["Policy.hidden = (8, 8), (4,)", "Task.env=['a/b:C-v0', '..']"],
    )


def test_each_combination_has_unique_directory(configurations):
    assert len({configuration.name for configuration in configurations}) == 16


def test_directory_names_list_escaped_choices(configurations):
    assert configurations[0].name == "paper-ant/Policy.hidden=(8,8)/Task.env=a%2Fb%3AC-v0"
    assert configurations[-1].name == "fast-hopper/bptt+model_med/Policy.hidden=(4,)/Task.env=.."


def test_configuration_combines_all_sources(configurations):
    settings = parsing.parse_settings(configurations[-1].gin_config)
    names = "Policy.hidden", "Imagination.sampling", "TRPO.damping", "AveragingRule.updates"
    assert [settings[name] for name in names] == ["(4,)", "@model_med", "7", "40"]


def test_configuration_excludes_settings_of_other_presets(configurations):
    assert "AveragingRule" not in configurations[0].gin_config


@pytest.mark.parametrize(("presets", "has_default"), [([], True), (["none"], False)])
def test_grid_without_presets_gets_fast_default(presets, has_default):
    (configuration,) = build_grid(presets, env="Pendulum-v1")
    assert (configuration.name, "@PolicyNoise" in configuration.gin_config) == ("", has_default)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"vary": ["TRPO.max_kl"]}, "--vary"),
        ({"vary": ["TRPO.maxkl = 1, 2"]}, "TRPO.max_kl"),
        ({"vary": ["Imagination.sampling = step_rand, eps_rand"]}, "--vary.*@"),
        ({"vary": ["TRPO.max_kl = 1, 2, 1"]}, "TRPO.max_kl=1"),
        ({"vary": ["Agent.seed = 1, 2"]}, "Agent.seed.*--seeds"),
        ({"vary": ["Task.env = 'A', 'B'"], "env": "C"}, "Task.env.*--env.*--vary"),
        ({"variants": ["variants/btpp.gin"]}, "variants/bptt.gin"),
        ({"presets": ["fast/default.gin"]}, "Task.env.*--presets"),
        ({"seeds": [17, 17]}, "17.*--seeds"),
        ({"seeds": range(10_001)}, "10,001.*10,000"),
    ],
)
def test_invalid_grid_is_rejected(arguments, pattern):
    with pytest.raises(UserError, match=pattern):
        build_grid(**arguments)
