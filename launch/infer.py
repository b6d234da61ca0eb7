"""`torchrun launch/infer.py key=value ...`, or `torchrun -m launch.infer`, is `ugnn infer` on many ranks."""

import sys

from launch.cli import main

if __name__ == "__main__":
    main(["infer", *sys.argv[1:]])
