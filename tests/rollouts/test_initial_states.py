import numpy as np
from builders import SEED
from known_models import build_cliff_rollouts


def test_sample_of_pool_size_covers_whole_pool():
    _, sampler = build_cliff_rollouts()
    assert len(np.unique(sampler.sample(50, SEED)[:, 0])) == 50
