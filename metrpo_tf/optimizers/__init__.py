"""Policy optimisers, and the advantage estimators and baselines that they use."""
