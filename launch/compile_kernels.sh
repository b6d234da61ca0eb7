#!/bin/sh
# Runs small jobs of the common kinds, which leaves their compiled kernels in Numba's cache for later jobs.
set -eu
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cd "$folder"

ugnn generate out=tables
ugnn partition data.dir=tables store=store partition.parts=2 partition.method=streaming
for job in model.name=sage model.name=gcn model.name=gat task.name=link_prediction; do
    ugnn train store=store run="${job#*=}" device=cpu train.max_steps=2 "$job"
    ugnn infer run="${job#*=}" device=cpu
done
