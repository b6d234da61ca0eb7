"""The commands that look at a model, a store or a run, and train nothing. Each runs on one rank."""
