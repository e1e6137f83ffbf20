import matplotlib.image
import pandas as pd
import pytest
from launching import METRPO, run_command

from metrpo_tf.analysis.learning_curves import read_curves, summarize_curves
from metrpo_tf.analysis.plotting import plot_learning_curves
from metrpo_tf.errors import UserError
from metrpo_tf.storage.manifest import RunManifest


def write_run(root_dir, returns, seed=0, env="Rig-v0", **settings):
    """Writes a run with `returns` by real step. `TRPO_max_kl=x` sets `TRPO.max_kl`."""
    settings = {name.replace("_", ".", 1): value for name, value in settings.items()}
    RunManifest(root_dir).write(
        {"settings": {"Task.env": repr(env), "Agent.seed": str(seed), **settings}}
    )
    if returns:
        table = pd.DataFrame(returns.items(), columns=["real_steps", "eval_return"])
        table.to_csv(root_dir / "metrics.csv", index=False)


def summarize_runs(*paths):
    return summarize_curves(read_curves(paths), "real_steps", ["eval_return"])


def test_summary_does_not_extrapolate_seeds(tmp_path):
    write_run(tmp_path / "a", {100: 0, 200: None, 300: 20, 500: 50}, 1)
    write_run(tmp_path / "b", {100: 2, 150: 1, 400: float("inf")}, 2)
    write_run(tmp_path / "a again", {100: 0}, 1)
    write_run(tmp_path / "deep/unstarted", {}, 3)
    summary = summarize_runs(tmp_path, tmp_path / "a")
    assert summary[["real_steps", "seeds", "mean", "min", "max"]].to_numpy().tolist() == [
        [100, 2, 1, 0, 2],
        [150, 2, 3, 1, 5],
        [300, 1, 20, 20, 20],
        [500, 1, 50, 50, 50],
    ]


def test_group_labels_use_fewest_distinguishing_settings(tmp_path):
    paper = {"Agent_fitter": "@EarlyStopping", "TRPO_max_kl": "0.01"}
    fast = {"Agent_fitter": "@WarmStart", "TRPO_max_kl": "0.05", "A_steps": "9"}
    for index, (settings, members) in enumerate([(paper, 1), (paper, 5), (fast, 1), (fast, 1)]):
        write_run(tmp_path / str(index), {1: 0}, index, Ensemble_members=str(members), **settings)
    write_run(tmp_path / "other", {1: 0}, env="Other-v0", **paper)
    assert summarize_runs(tmp_path)[["task", "group", "seeds"]].to_numpy().tolist() == [
        ["Rig-v0", "Agent.fitter = @EarlyStopping, Ensemble.members = 1", 1],
        ["Rig-v0", "Agent.fitter = @EarlyStopping, Ensemble.members = 5", 1],
        ["Rig-v0", "Agent.fitter = @WarmStart, Ensemble.members = 1", 2],
        ["Other-v0", "metrpo", 1],
    ]


def test_names_are_not_interpreted_as_mathtext_or_formulas(tmp_path):
    (directory := tmp_path / "=1+$\\x{$").mkdir()
    for seed in 1, 2:
        (directory / f"@rig-{seed}.csv").write_text(f"real_steps,eval_return\n10,-{seed}\n")
    plot_learning_curves(
        sorted(directory.iterdir()), tmp_path / "p.png", log_x=True, csv=tmp_path / "p.csv"
    )
    rows = (tmp_path / "p.csv").read_text().splitlines()
    assert rows[1:] == ["'@rig,'=1+$\\x{$,eval_return,10,2,-1.5,-2,-1"]


def test_command_plots_metrics_of_trained_run(completed_run, tmp_path):
    flags = "--x=wall_seconds", "--y=eval_return", "--y=imagined_return"
    out, csv = tmp_path / "new/p.png", tmp_path / "p.csv"
    result = run_command(METRPO, "plot", f"--out={out}", f"--csv={csv}", *flags, completed_run[0])
    assert result.returncode == 0, result.stderr
    assert matplotlib.image.imread(out).shape[1] == 1200
    metrics = pd.read_csv(completed_run[0] / "metrics.csv")
    assert pd.read_csv(csv)["mean"].tolist() == [*metrics.eval_return, *metrics.imagined_return]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"paths": []}, "paths"),
        ({"paths": ["nowhere"]}, "nowhere"),
        ({"paths": ["unstarted"]}, "eval_return"),
        ({"ys": ["return"]}, "'return'.*real_steps, eval_return"),
        ({"out": "run/metrics.csv"}, "--out=run/metrics.csv"),
        ({"csv": "run/metrics.csv"}, "--csv=run/metrics.csv"),
    ],
)
def test_plot_rejects_invalid_argument(tmp_path, monkeypatch, arguments, pattern):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", {1: 2})
    write_run(tmp_path / "unstarted", {})
    with pytest.raises(UserError, match=pattern):
        plot_learning_curves(**{"paths": ["run"], "out": "p.png", **arguments})
    assert not (tmp_path / "p.png").exists()


def test_plot_preserves_hidden_directories_beside_output(tmp_path):
    write_run(tmp_path / "run", {100: 0})
    for name in ".draft", ".draft.png", ".draft-curves.png":
        (tmp_path / name).mkdir()
        (tmp_path / name / "thesis.tex").touch()
    plot_learning_curves([tmp_path / "run"], tmp_path / "curves.png", csv=tmp_path / "curves.csv")
    assert len([*tmp_path.glob(".*/thesis.tex")]) == len([*tmp_path.glob(".*")]) == 3


def test_duplicate_run_is_reported(tmp_path, capsys):
    write_run(tmp_path / "long", {100: 0, 200: 1})
    write_run(tmp_path / "short", {100: 0})
    summarize_runs(tmp_path)
    assert str(tmp_path / "short") in capsys.readouterr().err


def test_run_without_evaluation_is_reported(tmp_path, capsys):
    write_run(tmp_path / "online", {100: 0, 200: 1})
    write_run(tmp_path / "offline", {0: None}, env=None)
    summarize_runs(tmp_path)
    warning = capsys.readouterr().err
    assert str(tmp_path / "offline") in warning and "--y=imagined_return" in warning
