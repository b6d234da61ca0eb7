"""`torchrun launch/train.py key=value ...`, or `torchrun -m launch.train`, is `ugnn train` on many ranks."""

import sys

from launch.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
