"""Optimisers, schedules, learnable embeddings, hop features, logs, and the Python API."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch_geometric.nn import SAGEConv

from launch.api import Job
from sampling.distributed.ranks import JobError
from tests import dense
from tests.graphs import Stored, awkward_graph, build, snapshot, write
from tests.jobs import embeddings, history, losses, metrics, weights
from tests.sampling.sampled import trainer_for


@pytest.fixture
def job(tmp_path, store, ranks):
    def job(arguments="", run="run"):
        basics = f"store={store} run={tmp_path / run} device=cpu model.hidden=8 model.dropout=0 train.epochs=3"
        return Job(*basics.split(), *arguments.split(), ranks=ranks)

    return job


def test_the_layers_have_a_weight_decay_of_their_own(tmp_path, job):
    given = "model.name=gcnii sampler.name=full train.optimizer=adamw train.epochs=1"
    job(f"{given} train.lr=0", "start").train()
    job(given, "plain").train()
    job(f"{given} train.weight_decay=2 train.layer_weight_decay=10").train()
    start, plain, decayed = (weights(tmp_path / run) for run in ("start", "plain", "run"))
    assert {"encoders", "stack", "readout"} <= {name.split(".")[0] for name in start}
    for name, values in start.items():
        decay = 10 if name.startswith("stack.") else 2
        torch.testing.assert_close(decayed[name], plain[name] - 0.01 * decay * values)


def test_rarer_validation_by_loss_counts_patience_in_epochs_and_sees_the_last_weights(tmp_path, job):
    given = "sampler.name=full task.metric=loss train.validate_every=3"
    result = job(f"{given} train.epochs=7").train()
    lines = [json.loads(line) for line in (tmp_path / "run" / "validation.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [3, 6]
    assert result["best_step"] == 7 and result["val"]["loss"] < lines[-1]["loss"]
    assert job(f"{given} train.epochs=30 train.lr=0 train.patience=5", "stuck").train()["steps"] == 9


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_adamw_warm_up_decay_and_clipping_equal_torchs(tmp_path, job, schedule):
    nodes, x, *matrices = dense.from_tables(awkward_graph(tmp_path / "tables"), directed=True)
    given = f"store={build(tmp_path, directed=True)} sampler.name=full"
    job(f"{given} train.lr=0", "start").train()
    given += (
        f" train.optimizer=adamw train.weight_decay=2 train.clip=0.3 train.warmup_steps=3 train.schedule={schedule}"
    )
    job(f"{given} train.epochs=12").train()
    parameters = {key: value.requires_grad_() for key, value in weights(tmp_path / "start").items()}
    optimizer, rates, expected = (
        torch.optim.AdamW(parameters.values(), 0.01, weight_decay=2),
        torch.optim.lr_scheduler,
        [],
    )
    decay = rates.CosineAnnealingLR(optimizer, 9) if schedule == "cosine" else rates.LinearLR(optimizer, 1, 0, 9)
    scheduler = rates.SequentialLR(optimizer, [rates.LinearLR(optimizer, 1 / 3, 1, 2), decay], [3])
    labels, training = np.unique(nodes["label"], return_inverse=True)[1], np.array(nodes["split"]) == "train"
    for _ in range(12):
        outputs = dense.model("sage", parameters, x, *matrices)[1]
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(outputs[training], torch.tensor(labels)[training])).backward()
        norm = nn.utils.clip_grad_norm_(parameters.values(), 0.3)
        expected.append([loss.item(), scheduler.get_last_lr()[0], norm.item()])
        optimizer.step()
        scheduler.step()
    found = [[line[key] for key in ("loss", "lr", "gradient_norm")] for line in history(tmp_path / "run")]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(JobError, match=r"train.decay_steps is 12 there and 20 here"):
        job(f"{given} train.epochs=20").train()


def test_learnable_embeddings_train_as_torchs_sparse_embedding_does(tmp_path, ranks):
    src, dst = np.random.default_rng(0).integers(200, size=(2, 300))
    write(tmp_path / "tables", nodes={"id": range(200), "label": np.arange(200) % 3}, edges={"src": src, "dst": dst})
    given = ["model.hidden=8", "model.dropout=0", "train.batch_size=10", "learnable.lr=0.05", "learnable.width=5"]
    ours, theirs = (trainer_for(build(tmp_path / own, dir=str(tmp_path / "tables")), ranks, *given) for own in "ab")
    first = ours.embedding_tables["node"].weight.detach().clone()
    table, touched = nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True), set()
    optimizers = torch.optim.SparseAdam(table.parameters(), 0.05), torch.optim.Adam(theirs.model.parameters(), 0.01)
    for step, batch in enumerate(map(ours.loader.batch, range(4))):
        outputs = theirs.model(batch.blocks, table(torch.from_numpy(batch.inputs["node"])))
        (loss := nn.functional.cross_entropy(outputs, batch.labels.long())).backward()
        assert ours.step(step, batch).read()[0]["loss"] == pytest.approx(loss.item(), abs=1e-6)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        touched |= set(batch.inputs["node"])
    torch.testing.assert_close(ours.embedding_tables["node"].weight, table.weight)
    assert set((table.weight != first).any(1).nonzero()[:, 0].tolist()) <= touched < set(range(200))


def test_learnable_embeddings_resume_and_follow_the_users_ids(tmp_path, stores, job):
    given = f"store={stores('bare')} task.name=link_prediction train.batch_size=500 train.checkpoint_every=2"
    for steps in (3, 9, 14):
        job(f"{given} train.max_steps={steps}").train()
    job(f"{given} train.max_steps=14", "straight").train()
    assert losses(tmp_path / "run") == losses(tmp_path / "straight") and metrics(tmp_path / "run") == metrics(
        tmp_path / "straight"
    )
    assert len(list((tmp_path / "run" / "learnable").iterdir())) <= 3 * 4  # the last, and the best of each checkpoint
    job(given).infer()
    before, edges = (
        embeddings(tmp_path / "run" / "embeddings"),
        pq.read_table(stores("bare").parent / "tables" / "edges.parquet"),
    )
    later = {end: [*map(str, edges[end].to_pylist()), new] for end, new in (("src", "x"), ("dst", "y"))}
    write(tmp_path / "tables", edges=later)
    job(f"store={build(tmp_path, 3, 'hash')} overwrite=true").infer()
    after = dict(zip(*embeddings(tmp_path / "run" / "embeddings").to_pydict().values(), strict=True))
    assert len(after) == 302 and np.isfinite(after["x"]).all()
    np.testing.assert_allclose(
        [after[str(i)] for i in before["id"].to_pylist()], before["embedding"].to_pylist(), atol=1e-5
    )
    for file in (tmp_path / "run" / "learnable").iterdir():
        assert pa.ipc.open_file(file).schema.names[:2] == ["id", "embedding"]
        file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(JobError, match=r"learnable/.*arrow is truncated"):
        job(f"{given} train.max_steps=15").train()


@pytest.mark.parametrize("name", ["sgc", "ssgc", "sign", "nagphormer"])
def test_hop_features_train_as_all_neighbours_do_with_no_edges(tmp_path, store, ranks, job, name):
    given = (
        f"model.name={name} model.scaling=standardize train.batch_size=60 train.lr=0.003 model.layer.channels.name=hops"
    )
    job(f"{given} infer.memory=500kB").train()
    job(f"{given} sampler.fanouts=[-1,-1]", "sampled").train()
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "sampled"), abs=1e-4)
    assert metrics(tmp_path / "run")["test"] == pytest.approx(metrics(tmp_path / "sampled")["test"], abs=1e-4)
    batch = trainer_for(store, ranks, f"model.name={name}").loader.batch(0)
    assert [len(block.edges.sources) for block in batch.blocks] == [0] and len(batch.inputs["node"]) == len(
        batch.labels
    )


def test_a_run_starts_from_anothers_weights(tmp_path, stores, job):
    store, start = f"store={stores('typed')} model.name=rgcn", f"train.init={tmp_path / 'first'} train.lr=0"
    job(f"{store} train.epochs=10", "first").train()
    job(f"{store} {start} seed=5", "same").train()
    assert metrics(tmp_path / "same")["test"] == pytest.approx(metrics(tmp_path / "first")["test"])
    job(f"{store} {start} task.name=link_prediction", "links").train()
    first, links = weights(tmp_path / "first"), weights(tmp_path / "links")
    assert first.keys() - links.keys() == {"readout.weight", "readout.bias"}
    assert all(torch.equal(first[name], tensor) for name, tensor in links.items())
    for arguments, message in ((f"{store} model.hidden=4", "do not fit this model"), ("", "the features of 'node'")):
        with pytest.raises(JobError, match=message):
            job(f"{arguments} {start}", "other").train()
        assert not any((tmp_path / "other").iterdir())


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path, job):
    given, run = "train.batch_size=40 train.epochs=9", tmp_path / "run"
    job(f"{given} train.max_steps=3").train()
    saved = (run / "last.safetensors").read_bytes()
    job(f"{given} train.max_steps=6").train()
    (run / "last.safetensors").write_bytes(saved)  # as if those steps had been lost to a kill
    job(f"{given} train.max_steps=9").train()
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 10))
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(run))
    assert {"time/sampling", "time/exchange", "time/compute", "validation/accuracy"} <= set(events.Tags()["scalars"])
    assert all(0 < line["compute"] < line["seconds"] for line in history(run))


class Net(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.convs = nn.ModuleList([SAGEConv(width, 16), SAGEConv(16, outputs)])

    def forward(self, blocks, h):
        for conv, block in zip(self.convs, blocks, strict=True):
            h = conv((h, h[: block.edges.num_dst]), torch.stack([block.edges.sources, block.edges.targets]))
            h = h if conv is self.convs[-1] else h.relu()
        return h


def test_the_users_module_trains_scores_and_embeds(tmp_path, stores, job):
    store = stores("plain")
    own = job(f"store={store} sampler.fanouts=[5,5] train.epochs=20 infer.memory=200MB")
    torch.manual_seed(0)
    result = own.train(module := Net(own.in_width, own.out_width))
    stored = Stored(store)
    nodes, ids = stored.nodes(), {node: i for i, node in enumerate(stored.nodes()["id"])}
    edges = torch.tensor([(ids[u], ids[v]) for u, v in stored.edges()]).T
    outputs = module.convs[1](module.convs[0](torch.tensor(nodes["feat"]), edges).relu(), edges).detach()
    right = (outputs.argmax(1).numpy() == nodes["label"])[np.array(nodes["split:split"]) == 3]
    assert result["test"]["accuracy"] == pytest.approx(right.mean()) and right.mean() > 0.7
    own.infer(Net(own.in_width, own.out_width))
    found = embeddings(tmp_path / "run" / "embeddings")["embedding"].to_pylist()
    np.testing.assert_allclose(found, outputs[np.argsort(nodes["id"])], atol=1e-4)
    before = snapshot(tmp_path)
    for attempt, message in ((own.infer, "your own module, Net"), (lambda: own.train(Net(6, 9)), "gives 9 outputs")):
        with pytest.raises(JobError, match=message):
            attempt()
    assert snapshot(tmp_path) == before


def test_the_users_module_predicts_links(stores, job):
    own = job(f"store={stores('bare')} task.name=link_prediction train.epochs=20 learnable.width=16")
    torch.manual_seed(0)
    assert own.train(Net(own.in_width, 12))["test"]["roc_auc"] > 0.75


def test_the_loader_serves_a_loop_of_ones_own(tmp_path, job):
    own = job("sampler.fanouts=[5,5] train.batch_size=50")
    torch.manual_seed(0)
    module, twin, found = Net(own.in_width, own.out_width), Net(own.in_width, own.out_width), []
    twin.load_state_dict(module.state_dict())
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for batch in (batch for epoch in range(3) for batch in own.loader().epoch(epoch)):
        loss = nn.functional.cross_entropy(
            module(batch.blocks, batch.features["node"])[batch.targets], batch.labels.long()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    own.train(twin)
    assert losses(tmp_path / "run") == pytest.approx(found, abs=1e-5)
