"""Times each feature against a lower bound. docs/results.md has the method and the results."""
