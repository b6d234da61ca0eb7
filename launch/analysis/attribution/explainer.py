"""Explains one prediction: it divides a score among the edges, and again among the inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch import console
from launch.analysis.attribution.examples import Example, Node
from launch.analysis.attribution.fields import ReceptiveField, load_fields
from launch.analysis.attribution.gated_model import GatedModel, Totals
from launch.analysis.attribution.gradients import Attribution, integrate_gradients
from launch.analysis.attribution.inputs import PAIR_HISTORY, FieldInputs, name_features
from launch.analysis.attribution.picture import Picture, draw_subgraph
from launch.analysis.attribution.rankings import InputEffects, describe_effect, find_largest, rank_inputs
from launch.analysis.attribution.scores import Score
from launch.analysis.attribution.user_edges import UserEdges
from launch.config.analysis import ExplainConfig
from launch.errors import ConfigError
from launch.inference.blockwise import BlockwisePass
from launch.inference.layerwise import LayerwisePass
from launch.inference.trained import TrainedModel
from sampling.batch import Batch
from unified import Model


@dataclass
class Explanation:
    summary: dict[str, Any]
    """An entry of the output's `predictions`."""
    picture: Picture | None


class Explainer:
    """Explains any of the `examples`, which share the work that takes a pass over the store."""

    def __init__(self, trained: TrainedModel, examples: list[Example], options: ExplainConfig, name: str) -> None:
        assert isinstance(trained.model, Model)
        self._trained = trained
        self._model = trained.model
        self._examples = examples
        self._options = options
        self._name = name
        self._has_totals = self._model.global_support and not trained.traits.needs_whole_graphs
        self._gated = GatedModel(self._model, name, self._layerwise_results[1] if self._has_totals else None)
        trained.head.requires_grad_(False)

    def explain(self, example: Example) -> Explanation:
        trained, options = self._trained, self._options
        store = trained.visibility.store
        fields = load_fields(trained, example, options.messages)
        inputs = [FieldInputs.read(trained, field) for field in fields]
        self._gated.check_gates(fields[0], inputs[0])
        edges = UserEdges(store, fields)
        embeddings = torch.stack([self._embed_exactly(field, own) for field, own in zip(fields, inputs, strict=True)])
        score = Score(trained, embeddings, example.batch, options.label)

        def score_gates(tensors: list[Tensor]) -> Tensor:
            gates = {relation: tensors[0][numbers] for relation, numbers in edges.numbers.items()}
            rows = [self._gated.embed(field, own, gates) for field, own in zip(fields, inputs, strict=True)]
            return score(torch.stack(rows), example.batch)

        def score_inputs(tensors: list[Tensor]) -> Tensor:
            remaining = iter(tensors)
            rows = [
                self._gated.embed(field, own.refill(remaining), {}) for field, own in zip(fields, inputs, strict=True)
            ]
            return score(torch.stack(rows), _refill_batch(example.batch, remaining))

        input_tensors = [tensor for own in inputs for tensor in own.list_tensors()] + _list_own_inputs(example.batch)
        by_edge = integrate_gradients(score_gates, [torch.ones(len(edges))], options.steps)
        by_input = integrate_gradients(score_inputs, input_tensors, options.steps)
        if not math.isfinite(by_edge.remainder + by_input.remainder):
            raise ConfigError(
                f"the prediction of {self._name} for {example.names['id']!r:.80} cannot be explained: "
                "its score or its gradients are not finite"
            )

        edge_effects = by_edge.effects[0].numpy()
        top_edges = find_largest(edge_effects, options.top)
        exact_score = float(score(embeddings, example.batch))
        summary = {
            **example.names,
            **score.summary,
            "score": exact_score,
            "score_without_edges": by_edge.baseline,
            "score_without_features": by_input.baseline,
            "edges": [edges.describe(number) | describe_effect(edge_effects[number]) for number in top_edges],
            **rank_inputs(trained, self._name_effects(example, fields, inputs, by_input), options.top),
            "receptive_field": {"edges": len(edges), "sampled": any(field.fanout is not None for field in fields)},
            "notes": self._write_notes(example, fields, by_edge, by_input),
        }
        return Explanation(summary, draw_subgraph(store, edges, edge_effects, top_edges, example.seeds))

    @torch.no_grad()
    def _embed_exactly(self, field: ReceptiveField, inputs: FieldInputs) -> Tensor:
        """Returns the embedding that `ugnn infer` gives, even if the field is only a sample."""
        if field.fanout is None:
            return self._gated.embed(field, inputs, {})
        assert field.seed is not None
        if field.latest is None:
            return self._layerwise_results[0][field.seed]

        trained = self._trained
        ntype, node = field.seed
        memory = trained.infer_config.memory
        blockwise = BlockwisePass(
            self._model, trained.traits, field.view, trained.features, memory, trained.device, None, trained.fanouts
        )
        return blockwise.compute_as_of(ntype, np.array([node]), np.array([field.latest]), self._model.width)[0]

    @cached_property
    def _layerwise_results(self) -> tuple[dict[Node, Tensor], Totals]:
        """Embeds all the examples' seeds within `infer.memory`, and finds any sums over the whole graph."""
        trained = self._trained
        graph = trained.graph
        seeds = sorted({seed for example in self._examples for seed in example.seeds})
        only = {ntype: np.array([node for own, node in seeds if own == ntype], np.int64) for ntype in graph.ntypes}
        memory = trained.infer_config.memory
        layerwise = LayerwisePass(self._model, graph, trained.features, memory, trained.device, only, trained.fanouts)

        embeddings: dict[tuple[str, int], Tensor] = {}
        with console.progress() as bars, console.watched(bars, "embedding") as report_progress:
            for table, nodes, rows in layerwise.run(report_progress):
                ntype = graph.schema(table).name
                embeddings |= {(ntype, node): row for node, row in zip(nodes.tolist(), rows.clone(), strict=True)}
        return embeddings, layerwise.totals

    def _name_effects(
        self, example: Example, fields: list[ReceptiveField], inputs: list[FieldInputs], attribution: Attribution
    ) -> list[InputEffects]:
        effects = iter(attribution.effects)
        named = []
        for field, own in zip(fields, inputs, strict=True):
            for ntype, columns in own.name_tensors(self._trained):
                named.append(InputEffects(ntype, field.nodes[ntype], columns, next(effects)))

        target = self._trained.meta.target
        one_row = np.zeros(1, np.int64)
        if example.batch.example_features is not None and target.features:
            columns = name_features(target.features, target.features.width, self._trained.visibility.store.manifest)
            named.append(InputEffects(None, one_row, columns, next(effects)))
        for history in effects:
            named.append(InputEffects(None, one_row, [PAIR_HISTORY] * history.shape[1], history))
        return named

    def _write_notes(
        self, example: Example, fields: list[ReceptiveField], by_edge: Attribution, by_input: Attribution
    ) -> list[str]:
        """Says where the explanation is less than the whole story."""
        notes = []
        if fanouts := [field.fanout for field in fields if field.fanout is not None]:
            cut = f"as few as {min(fanouts):,} in-edges of a relation" if min(fanouts) else "no edges at the outer hops"
            notes.append(
                f"The receptive field is past explain.messages={self._options.messages}, so the effects are those in "
                f"a sample of it, in which nodes keep {cut}. The prediction is exact. "
                f"The sample's score is {by_edge.score:.4g}."
            )
        if self._has_totals:
            notes.append("The model also reads sums over the whole graph. They are exact, and are held constant.")
        if example.batch.feature_sums is not None:
            notes.append("The least-squares fit of task.baseline is part of the score, and is held constant.")
        for name, attribution in (("edges", by_edge), ("features", by_input)):
            if not attribution.adds_up:
                notes.append(
                    f"The effects of the {name} miss {attribution.remainder:.4g} of a change of "
                    f"{attribution.score - attribution.baseline:.4g}, since the score moves abruptly as they fade. "
                    "Trust their order more than their sizes."
                )
        return notes


def _list_own_inputs(batch: Batch) -> list[Tensor]:
    """Returns any features of the pair or the graph itself, and any summary of the pair's earlier edges."""
    tensors = [batch.example_features, *(pairs.history for pairs in batch.pairs)]
    return [tensor.float() for tensor in tensors if tensor is not None]


def _refill_batch(batch: Batch, tensors: Iterator[Tensor]) -> Batch:
    """Undoes `_list_own_inputs`."""
    features = None if batch.example_features is None else next(tensors)
    pairs = [own if own.history is None else replace(own, history=next(tensors)) for own in batch.pairs]
    return replace(batch, example_features=features, pairs=pairs)
