# Node classification on a graph that is small enough to take whole in every step.
include: [common.yaml]
sampler: {name: full}
task: {metric: accuracy}
