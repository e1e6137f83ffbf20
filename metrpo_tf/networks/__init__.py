"""MLPs, stacked ensemble networks and normalisers."""
