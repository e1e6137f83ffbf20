"""Model-Ensemble Trust-Region Policy Optimization. Start reading at `agents/metrpo.py`.

Tensor shapes use these dimensions: K ensemble members, T time steps, B batch, A action, P policy
parameters, D model outputs, F one observation (a frame), W a history window of frames and actions,
and O the state that the networks receive, which equals F unless the task has a history or external
columns. F covers all columns in the environment's interface, and only `Task.columns` in a state.

Importing the package registers the paper's tasks with Gymnasium, and does not load TensorFlow.
"""

import os

from metrpo_tf.control_loop import ControlLoop
from metrpo_tf.errors import UserError
from metrpo_tf.learner import Learner
from metrpo_tf.serving.loader import load_policy
from metrpo_tf.tasks import register_paper_tasks

__all__ = ["ControlLoop", "Learner", "UserError", "load_policy"]
__version__ = "0.1.0"

register_paper_tasks()
# Set on import, because TensorFlow's first operation otherwise allocates almost all GPU memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# XLA's newer CPU emitters need 500 MB and 40% more time to compile programs of the same speed.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)
