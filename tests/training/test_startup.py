"""Invalid configurations of a new run, which must be rejected before anything is written."""

import pytest
from plants import COLUMNS, generate_log

from metrpo_tf.errors import UserError
from metrpo_tf.settings import InvalidSetting
from metrpo_tf.storage.manifest import RunNotFound
from metrpo_tf.training.command import train


def assert_rejected(root, error_type, pattern, **arguments):
    with pytest.raises(error_type, match=pattern) as error_info:
        train(root, **{"gin_files": ["fast/pendulum.gin"], **arguments})
    assert len(error_info.value.message.splitlines()) <= 4
    assert not root.exists()


@pytest.mark.parametrize(
    ("arguments", "error_type", "pattern"),
    [
        ({"gin_files": ["paper/halfcheetah.gin"]}, UserError, r"paper/half_cheetah\.gin"),
        ({"gin_files": None}, RunNotFound, "root_dir=.*run"),
        ({"gin_files": ["fast/default.gin"]}, UserError, r"--env|Task\.env"),
        ({"env": "Pendulm-v1"}, UserError, "`Pendulum`"),
        ({"env": "no_such_module:Plant-v0"}, UserError, "'no_such_module'"),
        ({"env": "CartPole-v1"}, UserError, r"Discrete\(2\)"),
        ({"start_from": "nowhere"}, RunNotFound, "start_from=.*nowhere"),
    ],
)
def test_invalid_argument_is_rejected(tmp_path, arguments, error_type, pattern):
    assert_rejected(tmp_path / "run", error_type, pattern, **arguments)


@pytest.mark.parametrize(
    ("bindings", "pattern"),
    [
        (["TRPO.maxkl = 1"], r"TRPO\.maxkl.*TRPO\.max_kl"),
        (["Ensembel.members = 1"], r"Ensemble\.members"),
        (["TRPO.max_kl 1"], "line 1"),
        (["TRPO.max_kl = %KL"], "%KL"),
        (["A = [%B]", "B = %A", "Policy.hidden = %A"], "%[AB]"),
        (["Imagination.sampling = @eps_rnd"], "eps_rnd"),
        (["Imagination.sampling = @eps_rand()"], r"Imagination\.sampling.*@eps_rand,"),
        (["Task.hidden_columns = [3]"], r"Task\.hidden_columns.*3"),
        (["Collector.max_noise = []"], r"Collector\.max_noise"),
    ],
)
def test_invalid_binding_is_rejected(tmp_path, bindings, pattern):
    assert_rejected(tmp_path / "run", UserError, pattern, gin_bindings=bindings)


@pytest.mark.parametrize(
    ("bindings", "pattern"),
    [
        (["TRPO.max_kl = -1"], r"TRPO\.max_kl = -1"),
        (["Ensemble.members = 2.5"], r"Ensemble\.members = 2\.5"),
        (["Policy.hidden = 32"], r"Policy\.hidden = 32"),
        (["Imagination.sampling = 'eps_rand'"], r"Imagination\.sampling = 'eps_rand'"),
        (["Imagination.sampling = @Critic"], r"Imagination\.sampling"),
        (["Agent.fitter = @Critic"], r"Agent\.fitter"),
        (["Dataset.hold_out_every = 1"], r"Dataset\.hold_out_every = 1.* 2"),
        (["TRPO.damping = 1e300"], r"TRPO\.damping"),
        (["Collector.first_steps = 10000001"], r"Collector\.first_steps.*10,?000,?000"),
        (["Run.target_return = 1", "Run.eval_episodes = 0"], r"target_return.*eval_episodes"),
    ],
)
def test_invalid_setting_value_is_rejected(tmp_path, bindings, pattern):
    assert_rejected(tmp_path / "run", InvalidSetting, pattern, gin_bindings=bindings)


@pytest.mark.parametrize(
    ("bindings", "name"),
    [
        (["Ensemble.hidden = (16000, 16000)"], "(?i)hidden"),
        ([f"Policy.hidden = {[16000] * 6}"], "(?i)hidden"),
        (["WarmStart.batch_size = 10000000"], r"WarmStart\.batch_size"),
        (["Critic.batch_size = 10000000"], r"Critic\.batch_size"),
        (["EnsembleJudge.rollouts = 10000000"], r"EnsembleJudge\.rollouts"),
        (["SinglePath.steps = 10000000", "Policy.hidden = [999]"], "SinglePath"),
    ],
)
def test_oversized_array_is_rejected(tmp_path, bindings, name):
    pattern = f"{name}.*1,000,000,000"
    assert_rejected(tmp_path / "run", InvalidSetting, pattern, gin_bindings=bindings)


def test_real_validator_requires_environment(tmp_path):
    generate_log(200).to_csv(log_path := tmp_path / "log.csv", index=False)
    files = ["fast/default.gin", "variants/judge_real.gin"]
    arguments = {"gin_files": files, "gin_bindings": COLUMNS, "logs": log_path}
    assert_rejected(tmp_path / "run", UserError, "RealJudge", **arguments)
