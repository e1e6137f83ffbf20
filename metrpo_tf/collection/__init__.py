"""Collection of real episodes, exploration, and deployment of the policy."""
