import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from launching import TESTS

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TESTS.parent / "benchmarks")
    from references import REFERENCES
    from report import print_report
    from resource_usage import read_usage
    from result_files import MixedResults, get_result_directory, read_results, write_run
    from run_suites import check_variant, list_runs, parse_arguments
    from score_policy import is_flipped, run_episode
    from single_run import Variant
    from suites import SUITES, TASKS


def write_result(root, label, task, seed, score, real_steps=50_000, bindings=""):
    curve = pd.DataFrame({"real_steps": [1, real_steps], "seconds": [1, 2], "eval_return": [5, 3]})
    path = get_result_directory(root, label, TASKS[task]) / f"{task}-{seed}.csv"
    write_run(path, curve, {"score": score, "peak_megabytes": 9, "bindings": bindings})


def test_runs_are_ordered_by_seed():
    runs = [(task.name, seed) for task, seed in list_runs(["walker-run", "ant"], [2, 1])]
    assert runs == [("ant", 1), ("walker-run", 1), ("ant", 2), ("walker-run", 2)]
    assert len(list_runs([*SUITES], None)) == 6 * 10 + 10 * 3 + 2 * 3


def test_control_references_have_their_published_means():
    means = [
        np.mean([reference.returns[task.name] for task in SUITES["control"].tasks])
        for reference in REFERENCES["control"]
    ]
    assert np.round(means).tolist() == [636, 399]


@pytest.mark.parametrize(
    "flags",
    [
        "--real_steps=100",
        "--gin_bindings=TRPO.max_kl=1",
        "--label=a",
        "--label=a --seeds=1001",
        "--label=../a --seeds=1",
        "--label=a --seeds=1 --gin_bindings=Task.action_repeat=4",
    ],
)
def test_flags_that_break_the_protocol_are_rejected(flags):
    with pytest.raises(SystemExit):
        parse_arguments(["hopper", *flags.split()])


def test_label_accepts_only_its_stored_variant(tmp_path):
    variant = Variant(["Policy.hidden=(8, 8)"], 100)
    write_result(tmp_path, "a", "ant", 1, 0, 100, variant.format_bindings())
    results = read_results(tmp_path, "a")
    check_variant(results, "a", Variant(["Policy.hidden = (8, 8)"], 100))
    for other in variant._replace(real_steps=200), variant._replace(bindings=[]):
        with pytest.raises(MixedResults):
            check_variant(results, "a", other)


@pytest.mark.parametrize("label", ["main", "a"])
@pytest.mark.parametrize("difference", [{"real_steps": 100}, {"bindings": "TRPO.max_kl = 1"}])
def test_mixed_files_are_rejected(tmp_path, label, difference):
    write_result(tmp_path, label, "ant", 1, 0)
    write_result(tmp_path, label, "ant", 2, 0, **difference)
    with pytest.raises(MixedResults):
        read_results(tmp_path, label)


def test_report_shows_missing_results_and_compares_common_seeds(tmp_path, capsys):
    for seed, score in {1: 100, 2: 900, 1001: 336, 1003: 1008}.items():
        write_result(tmp_path, "main", "walker-run", seed, score)
    for seed, score in {1: 436, 3: 0}.items():
        write_result(tmp_path, "a", "walker-run", seed, score)
    write_result(tmp_path, "short", "walker-run", 1, 0, real_steps=100)
    print_report(tmp_path, "main", ["control"], None)
    output = capsys.readouterr().out
    for expected in (
        "| walker-run | 50,000 | 336, missing, 1008 | **672** | 672 | 336 | 672 | 723 | 2,",
        "| fish-swim | missing |",
        "Mean over 1 of 10 tasks, from 2 of 30 runs: 672.",
        "| BRO | 1 of 10 | 672 | 672 | 1.00 |",
        "| walker-run | 1 | **100** (100) | **436** (436) | 336 | The baseline lacks seeds 3.",
        "difference / BRO over 1 of 10 tasks: 0.50.",
        "The real steps differ.",
    ):
        assert expected in output


def test_usage_is_that_of_the_first_sample_after_each_row(tmp_path):
    (tmp_path / "usage.csv").write_text("0,1,10\n1,2,30\n1,3,30\n3,4,20\n3,5,20\n")
    seconds, peak_megabytes = read_usage(tmp_path, 4)
    assert (seconds.tolist(), peak_megabytes) == ([2, 4, 4, 5], 30)


def test_episode_holds_each_action_and_sums_every_reward():
    env = gym.make("Pendulum-v1", max_episode_steps=5)
    actions = iter([[1.0], [-1.0], [2.0]])
    total_reward, _ = run_episode(env, lambda _: np.array(next(actions)), 0, action_repeat=2)
    env.reset(seed=0)
    assert total_reward == sum(env.step(np.array([x]))[1] for x in [1.0, 1.0, -1.0, -1.0, 2.0])


@pytest.mark.parametrize("pitch", [0, 1.2, np.pi, -3, 2 * np.pi, 3 * np.pi])
def test_flip_detection_matches_torso_orientation(pitch):
    env = gym.make("HalfCheetah-v5").unwrapped
    position = env.init_qpos.copy()
    position[2] = pitch
    env.set_state(position, env.init_qvel)
    assert is_flipped(env._get_obs()) == (env.data.body("torso").xmat[8] < 0)
