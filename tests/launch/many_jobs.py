"""Trains and embeds several configs in one launch, which saves starting the ranks for each."""

import json
import sys

from launch.config import Config
from launch.inference.job import infer
from launch.settings import read_arguments
from launch.training.job import train
from sampling.ranks import Ranks

if __name__ == "__main__":
    ranks = Ranks()
    for arguments in json.loads(sys.argv[1]):
        config = Config.of(read_arguments([*arguments, *sys.argv[2:]]))
        train(config, ranks)
        infer(config, ranks)
    ranks.close()
