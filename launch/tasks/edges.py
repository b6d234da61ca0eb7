"""Tasks whose examples are the edges of some relations, and those of them that predict an edge's label."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from launch.errors import ConfigError
from launch.tasks.base import Task, register_task
from launch.tasks.config import LabelDelayConfig, TaskConfig
from launch.tasks.decoders import DECODERS
from launch.tasks.heads import Head, LabelHead
from launch.tasks.mirrors import Mirrors, find_mirrors, name_mirrors, read_mirrors, with_reverses
from launch.tasks.supervised import Classification, ClassificationConfig, Regression, SupervisedTask
from launch.tasks.target import Target
from partition.store.manifest import EXPANDER, Manifest, Relation
from sampling.data.shards import ShardedGraph, Table
from sampling.data.time_inputs import TimeInputs
from sampling.examples.base import Examples
from sampling.examples.edges import EdgeExamples
from sampling.examples.links import find_reverse_relation
from sampling.examples.split_index import SplitIndex

if TYPE_CHECKING:
    from launch.tasks.data import TaskData


_MOST_MIRRORS_TO_LOG = 10


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int) else given


class EdgeConfig(TaskConfig):
    relations: Annotated[list[str] | None, BeforeValidator(as_list)] = None
    """Names, or `<source type>__<name>__<target type>`. Unset, those with labels; for links, those with a split, or
    all."""
    mirrors: dict[str, Annotated[list[str], BeforeValidator(as_list)]] | None = None
    """The relations that repeat or reverse some of those, and are hidden with them: `{bought_by: [buys]}`. Unset, they
    are found by their content."""
    decoder: Literal["dot", "cosine", "distmult", "rotation", "mlp"] | None = None
    """What scores an edge from its two ends. Unset, `mlp`; for links without time inputs `dot` or, with several
    relations, `distmult`; in recommendation `cosine`."""


class LabelledEdgeConfig(LabelDelayConfig, EdgeConfig):
    pass


class EdgeClassificationConfig(ClassificationConfig, LabelledEdgeConfig):
    pass


class EdgeTask(Task):
    """The model embeds the two ends of each example, and the head's decoder does the rest."""

    Config: ClassVar[type[TaskConfig]] = EdgeConfig
    level = "edge"

    _known_tables: tuple[Manifest, list[str], list[Table]] | None = None
    """The last result of `tables`, with what it followed from. A pass asks for it in every chunk."""

    def choose_relations(self, given: list[Relation]) -> list[Relation]:
        """Returns the relations to learn from if `task.relations` is unset, out of those that the user gave."""
        raise NotImplementedError

    def resolve(self, manifest: Manifest) -> None:
        if not self.config.relations:
            reverses = {find_reverse_relation(manifest, index) for index in range(len(manifest.relations))}
            given = [r for index, r in enumerate(manifest.relations) if index not in reverses and r.name != EXPANDER]
            self.set_keys(relations=["__".join(relation.key) for relation in self.choose_relations(given)])
        super().resolve(manifest)

    def fit_to_store(self, manifest: Manifest) -> None:
        known = {name for relation in manifest.relations for name in (relation.name, "__".join(relation.key))}
        if not known >= {*self.config.relations, *(self.config.mirrors or {})}:
            self.set_keys(relations=["__".join(manifest.relations[0].key)], mirrors={})

    def tables(self, manifest: Manifest) -> list[Table]:
        """They are ordered by the types of their ends, as `EdgeExamples` needs."""
        names = self.config.relations
        known = self._known_tables
        if known is None or known[0] is not manifest or known[1] is not names:
            indices = {index for name in names for index in manifest.relations_named(name, "task.relations")}
            ordered = sorted(indices, key=lambda index: (manifest.relations[index].key[::2], index))
            tables: list[Table] = [("edges", index) for index in ordered]
            self._known_tables = manifest, names, tables
            return list(tables)
        return list(known[2])

    def target_relations(self, manifest: Manifest) -> list[int]:
        return [index for _, index in self.tables(manifest)]

    def mirrors(self, manifest: Manifest) -> Mirrors:
        return read_mirrors(self.config.mirrors or {}, manifest)

    def inspect_graph(self, graph: ShardedGraph, timed: bool) -> None:
        if self.config.mirrors is None:
            mirrors = find_mirrors(graph, self.target_relations(graph.manifest))
            self.set_keys(mirrors=name_mirrors(mirrors, graph.manifest))

    def readout_width(self, target: Target) -> None:
        return None

    def is_example(self, graph: ShardedGraph, table: Table, rows: np.ndarray) -> np.ndarray:
        is_example = super().is_example(graph, table, rows)
        if graph.manifest.undirected:  # The store holds each edge both ways, and one of the two stands for it.
            src, dst = graph.edge_endpoints(table[1], rows)
            is_example &= src <= dst
        return is_example

    def list_paired_relations(self, manifest: Manifest) -> list[int]:
        """Those with times that join the same types as a target. Each is looked up both ways, so no reverse is."""
        target_types = {frozenset(manifest.relations[index].key[::2]) for index in self.target_relations(manifest)}
        return [
            index
            for index, relation in enumerate(manifest.relations)
            if "time" in relation.columns and not relation.reverse_of and frozenset(relation.key[::2]) in target_types
        ]

    def adopt_time_inputs(self, target: Target, inputs: TimeInputs) -> Target:
        return target.model_copy(update={"pair_width": inputs.pair_width})

    def describe_choices(self, head: Head) -> list[str]:
        mirrors = [
            f"{name} repeats or reverses {', '.join(targets):.200}, and gives none of its answers away; "
            "see task.mirrors"
            for name, targets in self.config.mirrors.items()
        ]
        return [*super().describe_choices(head), *mirrors[:_MOST_MIRRORS_TO_LOG]]

    @property
    def seeds_per_scored_example(self) -> int:
        return 2


class LabelledEdgeTask(EdgeTask, SupervisedTask):
    """The examples carry messages like any other edge. Only their labels are unknown to the model."""

    Config: ClassVar[type[TaskConfig]] = LabelledEdgeConfig

    def choose_relations(self, given: list[Relation]) -> list[Relation]:
        if labelled := [relation for relation in given if relation.label]:
            return labelled
        raise ConfigError("the edges have no labels; set data.edges.<relation>.label and partition again")

    def resolve(self, manifest: Manifest) -> None:
        if self.config.decoder in ("dot", "cosine", "rotation"):
            raise ConfigError(
                f"task.decoder={self.config.decoder} only scores links; {self.name} takes mlp or distmult"
            )
        self.set_keys(decoder=self.config.decoder or "mlp")
        super().resolve(manifest)

    @classmethod
    def priority(cls, manifest: Manifest) -> int:
        return 2 * cls.suits_labels(manifest.relations)

    def build_target(self, graph: ShardedGraph) -> Target:
        edges = {"relations": len(self.tables(graph.manifest)), "symmetric": graph.manifest.undirected}
        return super().build_target(graph).model_copy(update=edges)

    def find_unread_relations(self, manifest: Manifest, timed: bool) -> set[int]:
        """A mirror can tell a label by its own data, or by which of the examples it has. A whole copy cannot."""
        targets = self.target_relations(manifest)
        is_target = set(targets)
        unread = set()
        for index, repeated in self.mirrors(manifest).items():
            mirror = manifest.relations[index]
            is_whole = mirror.count == sum(manifest.relations[target].count for target in repeated)
            original = manifest.relations[repeated[0] if repeated else targets[0]]
            has_other_data = "weight" in set(mirror.columns) - set(original.columns)
            has_other_data |= mirror.features not in (None, original.features)
            if index not in is_target and (has_other_data or not is_whole or (timed and "time" not in mirror.columns)):
                unread.add(index)
        return unread

    def list_label_sources(self, manifest: Manifest) -> list[Table]:
        return [("edges", index) for index in with_reverses(self.target_relations(manifest), manifest)]

    def build_examples(self, data: TaskData, split: str, members: SplitIndex) -> Examples:
        return EdgeExamples(data.graph, members)

    def build_head(self, target: Target, width: int) -> Head:
        return LabelHead(target, self.build_objective(target), DECODERS[self.config.decoder](width, target))


@register_task("edge_classification")
class EdgeClassification(LabelledEdgeTask, Classification):
    Config = EdgeClassificationConfig


@register_task("edge_regression")
class EdgeRegression(LabelledEdgeTask, Regression):
    pass
