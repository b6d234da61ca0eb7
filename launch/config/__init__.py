"""The config: how it is read and composed, and the keys that it has."""

from launch.config.schema import Config, InferConfig, TrainConfig

__all__ = ["Config", "InferConfig", "TrainConfig"]
