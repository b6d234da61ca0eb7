"""Trains and embeds several configs in one launch, which saves starting the ranks for each."""

import json
import sys

from launch.api import Job

if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        job = Job(*arguments, *(word for word in sys.argv[2:] if not word.startswith("no-")))
        if "no-train" not in sys.argv:
            job.train()
        if "no-infer" not in sys.argv:
            job.infer()
