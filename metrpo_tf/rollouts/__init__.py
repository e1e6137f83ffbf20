"""Model rollouts, their initial states and their constraints."""
