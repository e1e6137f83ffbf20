"""The ME-TRPO agent and the model-free baseline. Read `metrpo.py` first."""
