"""The jobs: the command line, config, training and inference."""
