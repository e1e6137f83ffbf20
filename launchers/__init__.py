"""One absl launcher for each subcommand of `metrpo`."""
