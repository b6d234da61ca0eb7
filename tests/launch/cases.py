"""Every sampler and every kind of task, as (store, arguments)."""

import numpy as np

from tests.graphs import write

BASICS = [
    "device=cpu",
    "model.hidden=8",
    "model.heads=2",
    "model.dropout=0",
    "model.input_dropout=0",
    "train.max_steps=20",
    "train.batch_size=50",
]
DRAWN = "sampler.fanouts=[4,3]"
LINKS = "task.name=link_prediction task.negative_count=8 train.batch_size=100"
UNLABELLED = "task.name=self_supervised task.method="
HARD = "task.loss=bpr task.decoder=dot task.negative_count=16 task.hard_negatives=4 train.lr=0.003"
TASKS = "tasks.nodes.weight=2 tasks.links.name=link_prediction tasks.links.negative_count=8"
GRAPHS = "train.batch_size=8 task.name=graph_"

CASES = {
    "gcn": ("plain", f"model.name=gcn {DRAWN} infer.memory=2MB"),
    "sampled-validation": ("plain", f"model.name=sage {DRAWN} train.validation=sampled model.scaling=standardize"),
    "columns": ("columns", "model.name=sage sampler.fanouts=[2,2] train.batch_size=10"),
    "weighted": ("plain", f"model.name=gcn {DRAWN} sampler.weighted=true task.class_weights=balanced"),
    "focal": ("plain", f"model.name=gcn {DRAWN} task.focal_gamma=2 task.metric=brier"),
    "temporal": ("timed", f"model.name=gcn {DRAWN}"),
    "temporal-draws": ("timed", f"model.name=gcn {DRAWN} sampler.recent=false sampler.time_inputs=false"),
    "time-encoding": ("timed", f"model.name=tgat {DRAWN}"),
    "label-table": ("timed", f"task.labels=TIMED_LABELS task.label_delay=3 {DRAWN} infer.memory=2MB"),
    "label-table-timeless": ("plain", f"task.labels=TIMELESS_LABELS model.name=gcn {DRAWN}"),
    "edge-history": ("timed", "task.name=edge_classification task.label_delay=2 model.layers=1"),
    "labor": ("plain", f"model.name=gat {DRAWN} sampler.name=labor train.clip=0.1 task.metric=macro_f1"),
    "label-inputs": ("plain", f"model.name=unimp {DRAWN} infer.memory=2MB"),
    "label-inputs-typed": ("typed", "model.name=rgcn model.label_inputs=0.5 sampler.name=full"),
    "shadow": ("plain", "model.name=gcn model.layers=3 sampler.name=shadow sampler.fanouts=[3,2]"),
    "cluster": ("plain", "model.name=gcn sampler.name=cluster"),
    "saint-node": ("plain", "model.name=gcn sampler.name=saint sampler.method=node sampler.coverage=3"),
    "saint-edge": ("plain-multi", "sampler.name=saint sampler.method=edge sampler.coverage=3 task.metric=roc_auc"),
    "saint-walk": ("typed", "model.name=rgcn sampler.name=saint sampler.coverage=3 train.batch_size=25"),
    "precomputed": ("plain-number", "model.name=sign model.scaling=minmax train.schedule=cosine train.warmup_steps=3"),
    "kernelized": ("plain", f"model.name=sgformer {DRAWN} infer.memory=8MB"),
    "kernelized-full": ("plain", "model.name=sgformer sampler.name=full"),
    "norms": ("plain", "model.name=performer model.norm=batch model.virtual_node=true train.lr=0.003"),
    "filter": ("plain", "model.name=chebnet sampler.fanouts=[3,2,2,2] model.norm=graph train.batch_size=100"),
    "fewer-seeds-than-ranks": ("plain", f"model.name=sgformer {DRAWN} train.batch_size=2 train.lr=0.001"),
    "early-stop": ("plain", f"model.name=gcn {DRAWN} train.patience=1 train.lr=0"),
    "typed": ("typed", f"model.name=han {DRAWN} sampler.relation_fanouts.knows=[1,0] train.batch_size=20"),
    "foreign-keys": ("shop", f"model.name=rgcn {DRAWN} train.batch_size=20"),
    "dgi": ("plain", f"{UNLABELLED}dgi {DRAWN} model.layers=2"),
    "dgi-temporal": ("timed", f"{UNLABELLED}dgi {DRAWN} model.layers=2 task.probe=false"),
    "bgrl": ("bare", f"{UNLABELLED}bgrl {DRAWN}"),
    "graphmae": ("typed", f"{UNLABELLED}graphmae {DRAWN} model.layers=2"),
    "tasks": ("typed", f"{TASKS} tasks.links.relations=buys model.name=rgcn {DRAWN} learnable.with_features=[user]"),
    "edge-classes": ("plain", f"task.name=edge_classification {DRAWN} task.metric=roc_auc"),
    "edge-numbers": ("plain-number", "task.name=edge_regression task.decoder=distmult sampler.name=cluster"),
    "links": ("plain", f"{LINKS} model.name=gcn {DRAWN} task.metric=roc_auc"),
    "links-full": ("plain", f"{LINKS} model.name=sgformer sampler.name=full task.candidates=50"),
    "links-temporal": ("timed", f"{LINKS} model.name=gcn model.layers=1 task.candidates=5"),
    "links-learnable": ("bare", f"{LINKS} {DRAWN} task.negatives=degree task.decoder=mlp train.clip=1"),
    "links-typed": ("typed", f"{LINKS} model.name=rgcn sampler.name=labor task.relations=buys task.negatives=in_batch"),
    "links-lightgcn": ("mirrored", f"{LINKS} model.name=lightgcn model.layers=2 task.relations=buys {DRAWN}"),
    "links-saint": ("bare", f"{LINKS} sampler.name=saint sampler.subgraph_nodes=60 sampler.coverage=2"),
    "recommend": ("purchases", f"task.metric=ndcg@5 task.relations=buys {DRAWN} infer.top_k=4 infer.memory=300kB"),
    "top-k-temporal": ("purchases", f"{LINKS} task.relations=buys task.candidates=5 task.loss=binary infer.top_k=3"),
    "recommend-hard": ("bare", f"task.metric=recall@20 {DRAWN} model.name=ngcf model.layers=2 {HARD}"),
    "graph-classes": ("graphs", f"{GRAPHS}classification model.name=gine"),
    "graph-batch-norm": ("graphs", f"{GRAPHS}classification model.name=gcnii model.norm=batch model.pooling=max"),
    "graph-flags": ("graphs-multi", f"{GRAPHS}classification model.name=ppgn train.batch_size=4 train.lr=0.001"),
    "graph-numbers": ("graphs-number", f"{GRAPHS}regression model.name=gps task.metric=mae train.lr=0.003"),
    "nodes-of-graphs": ("graphs", "model.name=graphormer train.batch_size=8 train.lr=0.003"),
}


def write_label_tables(folder):
    """Writes labels for the nodes of the stores `plain` and `timed`, and returns the tables' paths by placeholder."""
    rng = np.random.default_rng(0)
    ids = [f"n{i}" for i in rng.integers(200, size=900)]
    write(
        folder,
        timed_labels={"id": ids, "time": rng.integers(60, size=900), "label": rng.normal(size=900)},
        timeless_labels={"id": [f"n{i}" for i in range(500)], "label": rng.choice(["a", "b"], 500)},
    )
    return {name.upper(): str(folder / f"{name}.parquet") for name in ("timed_labels", "timeless_labels")}


def arguments(name, store, folder):
    given = CASES[name][1]
    if "task.labels" in given:
        for placeholder, path in write_label_tables(folder).items():
            given = given.replace(placeholder, path)
    return [*BASICS, *given.split(), f"store={store}", f"run={folder / name}"]
