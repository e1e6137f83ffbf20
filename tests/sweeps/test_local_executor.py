import pytest

from metrpo_tf.sweeps.local_executor import allocate_resources


@pytest.mark.parametrize(
    ("gpu_ids", "cores_per_run", "runs_per_gpu", "expected"),
    [
        ([], 2, 4, [([0, 2], ""), ([4, 5], "")]),
        (["3"], 1, 2, [([0], "3"), ([2], "3")]),
        (["0", "1"], 1, 4, [([0], "0"), ([2], "1"), ([4], "0"), ([5], "1"), ([9], "0")]),
        (["0"], 5, 0, [([0, 2, 4, 5, 9], "")]),
    ],
)
def test_runs_get_disjoint_cores_with_round_robin_gpus(
    gpu_ids, cores_per_run, runs_per_gpu, expected
):
    assert allocate_resources([0, 2, 4, 5, 9], gpu_ids, cores_per_run, runs_per_gpu) == expected
