"""Scores a trainer's model, and the task's trivial baseline, on the validation and test examples."""

from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launch.console import ReportProgress
from launch.inference.blockwise import BlockwisePass
from launch.inference.graphwise import GraphwisePass
from launch.inference.layerwise import LayerwisePass
from launch.models.build import add_embedding_columns
from launch.runs.folder import PREDICTIONS, RunFolder
from launch.tasks import Tally
from launch.tasks.budget import estimate_prediction_bytes, share_memory
from launch.tasks.probe import PROBE, ProbeHead
from launch.tasks.scores import TallyTotal
from launch.training.network import add_learnable_embeddings, encode_batch, gather_outputs
from launch.training.predictions import PredictionWriter
from launch.training.trainer import Learner
from sampling.batch import Batch
from sampling.data.scratch import HostFile, HostRows
from sampling.device.pipeline import ChunkPipeline
from sampling.distributed.ranks import JobError
from sampling.loader import Loader
from unified import Model

Metrics = dict[str, float]
NodeOutputs = dict[str, tuple[np.ndarray, np.ndarray]]
"""By type, some rising nodes of this host, and the model's outputs for them."""

_CHEAP_PASS = 10**7  # edges read


class Scorer:
    """Every method is collective, and reports its progress equally often on every rank."""

    def __init__(self, trainer: Learner) -> None:
        self.trainer = trainer
        self.loaders = trainer.loaders
        self.data = trainer.data
        self.ranks = trainer.ranks
        head_bytes = estimate_prediction_bytes(trainer.network.head, self.data.target)
        hidden_width = trainer.config.model.hidden
        self._exact_loader = cache(partial(self.loaders.build_exact, hidden_width=hidden_width, head_bytes=head_bytes))
        # In an edge task, every rank holds both ends of all the batch's examples.
        row_copies = 8 * self.ranks.local_size if self.data.task.level == "edge" else 2
        self._build_planner = partial(
            self.loaders.build_planner, head_bytes=head_bytes + 4 * row_copies * trainer.width
        )

    @property
    def has_validation(self) -> bool:
        return len(self.data.examples["val"]) > 0

    def build_writer(self, folder: RunFolder, path: str = PREDICTIONS) -> PredictionWriter:
        """Returns what writes the predictions behind the scores."""
        trainer = self.trainer
        return PredictionWriter(folder, self.data, trainer.network.head, trainer.config.infer.probabilities, path)

    @property
    def validates_exactly(self) -> bool:
        """By default it does, unless a pass over the whole graph would read more edges than an epoch can."""
        choice, data, sampler = self.trainer.config.train.validation, self.data, self.loaders.sampler
        if data.task.is_scored_by_loss or data.task.needs_all_embeddings:  # It has only one way.
            return True
        if choice != "auto":
            return choice == "exact"
        if data.timed:
            return False
        if not sampler.draws_neighbors or data.task.removes_examples:  # Each batch of links would embed all candidates.
            return True
        edges_in_pass = sum(relation.count for relation in data.graph.manifest.relations) * len(sampler.block_fanouts())
        growth = [np.inf if fanout < 0 else fanout + 1.0 for fanout in sampler.config.fanouts or [0]]
        edges_in_epoch = (len(data.examples["train"]) + len(data.examples["val"])) * np.cumprod(growth).sum()
        return edges_in_pass <= max(_CHEAP_PASS, edges_in_epoch)

    def validate(self, report_progress: ReportProgress) -> Metrics:
        if self.validates_exactly:
            return self.score(["val"], report_progress)["val"]
        self.trainer.share_buffers()
        # These are the same draws every time, so that epochs compare.
        if PROBE in self.data.examples:
            self._fit_probe(self.loaders.build_sampled(PROBE), self._encode)
        return self._score_batches("val", self.loaders.build_sampled("val"), self._encode, report_progress)

    def score(
        self, splits: list[str], report_progress: ReportProgress, writer: PredictionWriter | None = None
    ) -> dict[str, Metrics]:
        """Scores those of the splits that have examples, over all neighbours, or else all of the most recent."""
        self.trainer.share_buffers()
        splits = [split for split in splits if len(self.data.examples[split])]
        if self.data.task.is_scored_by_loss:
            return {split: self._score_by_loss(split, report_progress) for split in splits}
        needed = [*splits, PROBE] if PROBE in self.data.examples else splits
        loaders = {split: loader for split in needed if (loader := self._exact_loader(split))}
        compute_outputs: Callable[[Batch], Tensor] = self._encode
        report_batches = report_progress
        if needed and not loaders:
            compute_outputs = partial(self._look_up, self._embed_and_rank(needed, report_progress))
            loaders = {split: self._build_planner(split) for split in needed}
            report_batches = lambda _: report_progress(1)  # noqa: E731
        if PROBE in loaders:
            self._fit_probe(loaders[PROBE], compute_outputs)
        return {
            split: self._score_batches(split, loaders[split], compute_outputs, report_batches, writer)
            for split in splits
        }

    @torch.no_grad()
    def score_baseline(self, splits: list[str]) -> dict[str, Metrics]:
        """Returns the same metrics for the task's trivial model, if it has one."""
        tally = self.data.task.build_baseline(self.data)
        scores = {}
        for split in splits if tally else []:
            assert tally is not None
            total = self._start_total()
            for batch in self._build_planner(split).epoch():
                total.add(tally(batch))
            scores[split] = self._compute_metrics(total, split)
        return scores

    @torch.no_grad()
    def _score_batches(
        self,
        split: str,
        loader: Loader,
        compute_outputs: Callable[[Batch], Tensor],
        report_progress: ReportProgress,
        writer: PredictionWriter | None = None,
    ) -> Metrics:
        head = self.trainer.network.eval().head

        def run_batches() -> Generator[tuple[Tensor, Batch], None, None]:
            with closing(loader.epoch()) as batches:
                for step, batch in enumerate(batches):
                    yield gather_outputs(compute_outputs(batch), batch, self.ranks.main), batch.to(self.trainer.device)
                    report_progress((step + 1) / loader.steps_per_epoch)

        # Calibrating takes a pass of its own, so it waits for the final scores unless it changes the metric.
        if split == "val" and (writer or self.data.task.config.metric == "brier"):
            with closing(run_batches()) as scored:
                head.calibrate(scored, len(self.data.examples[split]), self.ranks.main)
        total = self._start_total()
        with writer.writing(split) if writer else nullcontext() as add_predictions, closing(run_batches()) as scored:
            for outputs, batch in scored:
                tally = head.tally(outputs, batch)
                if add_predictions:
                    add_predictions(batch, outputs, tally)
                total.add(tally)
        return self._compute_metrics(total, split)

    @torch.no_grad()
    def _score_by_loss(self, split: str, report_progress: ReportProgress) -> Metrics:
        """Returns the training loss of a split, on batches that are sampled and corrupted alike every time."""
        trainer = self.trainer
        loader = self.loaders.build_sampled(split)
        total = self._start_total()
        with closing(loader.epoch()) as batches:
            for step, batch in enumerate(batches):
                batch, _ = add_learnable_embeddings(batch, trainer.embedding_tables, trainer.device)
                loss, weight = trainer.network.eval()(batch, trainer.device)
                total.add(Tally(torch.tensor([float(loss), float(weight)], dtype=torch.float64), torch.zeros(0)))
                report_progress((step + 1) / loader.steps_per_epoch)
        return self._compute_metrics(total, split)

    @torch.no_grad()
    def _fit_probe(self, loader: Loader, compute_outputs: Callable[[Batch], Tensor]) -> None:
        head = self.trainer.network.eval().head
        assert isinstance(head, ProbeHead)
        rows, labels = [], []
        with closing(loader.epoch()) as batches:
            for batch in batches:
                outputs = compute_outputs(batch)
                batch = batch.to(self.trainer.device)
                assert batch.labels is not None
                rows.append(head.select_examples(outputs, batch))
                labels.append(batch.labels)
        head.fit_probe(torch.cat(rows), torch.cat(labels), self.ranks.main)

    def _start_total(self) -> TallyTotal:
        return TallyTotal(share_memory(self.trainer.config.infer.memory, 4 * self.ranks.local_size))

    def _compute_metrics(self, total: TallyTotal, split: str) -> Metrics:
        metric = self.data.task.config.metric
        metrics = total.compute_metrics(self.trainer.network.head, metric, self.ranks)
        if split == "val" and metric not in metrics:
            raise JobError(
                f"task.metric={metric} cannot be computed on the validation split, which gives {', '.join(metrics)}; "
                "an area under a curve needs both classes there"
            )
        return metrics

    def _encode(self, batch: Batch) -> Tensor:
        trainer = self.trainer
        batch, _ = add_learnable_embeddings(batch, trainer.embedding_tables, trainer.device)
        return encode_batch(trainer.model, batch, self.ranks.main)

    def _look_up(self, outputs: NodeOutputs, batch: Batch) -> Tensor:
        rows = []
        for ntype, seeds in batch.seeds.items():
            if ntype in outputs:
                nodes, values = outputs[ntype]
                rows.append(values[np.searchsorted(nodes, seeds)])
        found = torch.from_numpy(np.concatenate(rows)).to(self.trainer.device)
        return found if self._deferred_readout is None else self._deferred_readout(found).float()

    @cached_property
    def _deferred_readout(self) -> nn.Module | None:
        """The readout, if it widens the rows, as for many classes. A pass then keeps embeddings in place of outputs."""
        trainer = self.trainer
        if not (isinstance(trainer.model, Model) and trainer.traits.is_declared) or self.data.task.needs_all_embeddings:
            return None
        return trainer.model.readout if trainer.width > trainer.model.width else None

    def _list_wanted_nodes(self, splits: list[str]) -> dict[str, np.ndarray]:
        """Returns this host's nodes that the examples may need. Any node at the end of an edge may be a candidate."""
        graph, tables = self.data.graph, self.data.tables
        if self.data.task.level == "edge":
            ntypes = {ntype for _, index in tables for ntype in graph.manifest.relations[index].key[::2]}
            return {ntype: graph.local_nodes(ntype) for ntype in graph.ntypes if ntype in ntypes}
        examples = [self.data.examples[split] for split in splits]
        nodes = [each.find_nodes(each.index.local_ids) for each in examples]
        return {graph.schema(tables[0]).name: np.unique(np.concatenate(nodes))}

    def _embed_and_rank(self, splits: list[str], report_progress: ReportProgress) -> NodeOutputs:
        """Runs a whole pass, and shows its outputs to a task that needs them all."""
        data, trainer = self.data, self.trainer
        outputs = self._run_whole_pass(splits, report_progress)
        if data.task.needs_all_embeddings:
            head = trainer.network.eval().head
            columns = {
                ntype: HostRows(data.graph, data.graph.manifest.node_type(ntype).bounds).column(values)
                for ntype, (_, values) in outputs.items()
            }
            for split in splits:
                data.task.rank_all_nodes(data, split, head, columns, trainer.device, report_progress)
        return outputs

    @torch.no_grad()
    def _run_whole_pass(self, splits: list[str], report_progress: ReportProgress) -> NodeOutputs:
        trainer, model, graph = self.trainer, self.trainer.model, self.loaders.graph
        wanted = self._list_wanted_nodes(splits)
        is_layerwise = trainer.traits.is_declared and not trainer.traits.needs_whole_graphs
        stored = self.loaders.features
        embeddings: dict[str, Any] = {
            ntype: table.as_state() if is_layerwise and ntype not in stored else table.column()
            for ntype, table in trainer.embedding_tables.items()
        }
        features = add_embedding_columns(graph, stored, embeddings)
        arguments = (graph, features, trainer.config.infer.memory, trainer.device, wanted)
        fanouts = self.loaders.sampler.exact_fanouts()
        if trainer.traits.needs_whole_graphs:
            assert isinstance(model, Model)
            size = trainer.config.train.batch_size
            graphwise = GraphwisePass(model.eval(), trainer.traits.needs, graph, features, size, trainer.device, wanted)
            chunks, readout = graphwise.run(report_progress), model.readout
        elif is_layerwise:
            assert isinstance(model, Model)
            chunks, readout = LayerwisePass(model, *arguments, fanouts).run(report_progress), model.readout
        else:
            blockwise = BlockwisePass(model, trainer.traits, *arguments, fanouts, trainer.width)
            chunks, readout = blockwise.run(report_progress), nn.Identity()
        width = trainer.width
        if self._deferred_readout is not None:
            assert isinstance(model, Model)
            readout, width = nn.Identity(), model.width
        files = {ntype: HostFile(self.ranks) for ntype in wanted}
        outputs = (
            ((graph.schema(table).name, nodes), readout(rows).float()) for table, nodes, rows in chunks if len(nodes)
        )
        for (ntype, nodes), values in ChunkPipeline(trainer.device).copy_to_host(outputs):
            first = int(np.searchsorted(wanted[ntype], nodes[0]))
            files[ntype].write(4 * width * first, values)
        return {ntype: (wanted[ntype], file.finish(np.float32).reshape(-1, width)) for ntype, file in files.items()}
