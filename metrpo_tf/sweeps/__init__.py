"""Hyperparameter sweeps on the local machine or on a Ray cluster."""
