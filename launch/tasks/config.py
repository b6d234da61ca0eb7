"""The `task` section of a config, and what it leaves to be derived from the store."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt

from launch.errors import ConfigError
from partition.manifest import EXPANDER, Manifest, NodeType, Relation
from partition.section import Section
from sampling.candidates import MOST_TO_RANK_ALL
from sampling.links import NegativeKind, reverse_of
from sampling.shards import GRAPHS, Table

TaskName = Literal[
    "node_classification",
    "node_regression",
    "edge_classification",
    "edge_regression",
    "graph_classification",
    "graph_regression",
    "link_prediction",
]
Level = Literal["node", "edge", "graph", "link"]
TargetKind = Literal["class", "multi", "number", "link"]

METRICS: dict[TargetKind, tuple[str, ...]] = {  # The first is the default.
    "class": ("accuracy", "macro_f1", "micro_f1", "roc_auc", "average_precision"),
    "multi": ("micro_f1", "macro_f1", "accuracy", "roc_auc", "average_precision"),
    "number": ("rmse", "mae"),
    "link": ("mrr", "hits@K", "roc_auc"),
}
RANKED = ("roc_auc", "average_precision")
_OF_LINKS = ("negatives", "negative_count", "candidates", "target_share", "loss")


class TaskConfig(Section):
    name: TaskName | None = None
    """Unset, it follows from the labels."""
    node_type: str | None = None
    """Unset, the only one with labels."""
    relations: Annotated[list[str] | None, BeforeValidator(lambda v: [v] if isinstance(v, str | int) else v)] = None
    """Names, or `<source type>__<name>__<target type>`. Unset, those with labels; for links, those with a split, or
    all."""
    split: str | None = None
    """A split column. Unset, `split` or the first."""
    fold: NonNegativeInt | None = None
    """Test on this fold, and validate on the next."""
    metric: str | None = None
    """It chooses the best weights. Unset, `accuracy`, `micro_f1`, `rmse` or `mrr`, by the kind of label."""
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """`balanced`, or a weight for some classes: `{fraud: 20}`."""
    baseline: bool | None = None
    """The least-squares fit under a graph's regression. Unset, on with sum pooling."""
    decoder: Literal["dot", "distmult", "mlp"] | None = None
    """Of an edge's ends. Unset, `mlp`; for links `dot` or, with several relations, `distmult`."""
    negatives: NegativeKind | None = None
    """How they are drawn for links. Unset, `uniform`."""
    negative_count: int | None = Field(default=None, ge=1, le=65_536)
    """For each end. Unset, 128, or 4 if temporal."""
    candidates: int | None = Field(default=None, ge=1, le=10**6)
    """The nodes that a held-out edge's end is ranked among. Unset, all, or 1,000 on a large graph; 20 if temporal."""
    target_share: float | None = Field(default=None, gt=0, lt=1)
    """The edges that a step predicts under `full`, `cluster` and `saint`. Unset, 0.2."""
    loss: Literal["softmax", "binary"] | None = None
    """Of links. Unset, `softmax` or, for `roc_auc`, `binary`."""

    @property
    def level(self) -> Level:
        return str(self.name).partition("_")[0]  # type: ignore[return-value]

    @property
    def on_edges(self) -> bool:
        return self.level in ("edge", "link")

    def tables(self, manifest: Manifest) -> list[Table]:
        """Where the examples are. Relations go by the types of their ends."""
        if self.on_edges:
            found = {i for name in self.relations or [] for i in manifest.relations_named(name, "task.relations")}
            return [("edges", i) for i in sorted(found, key=lambda i: (manifest.relations[i].key[::2], i))]
        kinds = [nodes.name for nodes in manifest.node_types]
        return [GRAPHS] if self.level == "graph" else [("nodes", kinds.index(str(self.node_type)))]

    def kind(self, about: NodeType | Relation) -> TargetKind:
        if self.level == "link" or str(self.name).endswith("regression"):
            return "link" if self.level == "link" else "number"
        return "multi" if about.label == "multi" else "class"

    def resolved(self, manifest: Manifest, timed: bool = False) -> "TaskConfig":
        """Checked against a store, with every key that applies filled in."""
        found = self.model_copy(update={"name": self.name or _name(manifest)})
        found = found.model_copy(update=found._subject(manifest))
        tables = [manifest.table(*table) for table in found.tables(manifest)]
        kind = found.kind(tables[0])
        if kind != "link":
            _check_labels(tables, kind)
        if timed and (found.level == "graph" or any("time" not in about.columns for about in tables)):
            raise ConfigError(
                f"sampler.temporal needs nodes or edges with a `time` to learn, unlike {tables[0].name!r}"
            )
        splits = {found._split(about) for about in tables}
        if len(splits) > 1:
            raise ConfigError("only some of task.relations have that split column; list those, or the others")
        update = {"split": splits.pop(), "metric": found._metric(kind, tables[0])}
        found._refuse_unused(kind)
        if kind == "link":
            update |= found._of_links(manifest, tables, update["metric"], timed)
        elif found.on_edges:
            update["decoder"] = self.decoder or "mlp"
        return found.model_copy(update=update)

    def _subject(self, manifest: Manifest) -> dict[str, Any]:
        if self.level == "graph":
            if manifest.graphs is None:
                raise ConfigError(f"{self.name} needs a set of graphs; give the nodes a `graph_id` and partition again")
            return {}
        if self.on_edges:
            return {"relations": self.relations or _relations(manifest, self.level)}
        labelled = [nodes.name for nodes in manifest.node_types if nodes.label]
        if not labelled:
            raise ConfigError("the nodes have no labels; set data.nodes.<type>.label and partition again")
        if self.node_type not in labelled and (self.node_type is not None or len(labelled) > 1):
            raise ConfigError(f"set task.node_type to a node type with labels: {', '.join(labelled)}")
        return {"node_type": self.node_type or labelled[0]}

    def _split(self, about: NodeType | Relation) -> str | None:
        """None for a fold or, on edges, for a random split."""
        if self.fold is not None or not (about.splits or self.on_edges):
            if self.fold not in about.folds:
                folds = ", ".join(map(str, about.folds)) or "it has no fold column"
                raise ConfigError(f"task.fold must be one of the store's folds ({folds})")
            return None
        wanted = (self.split or "split").strip().casefold()
        if wanted in about.splits:
            return wanted
        if self.split is None or (wanted == "split" and len(about.splits) <= 1):
            return next(iter(about.splits), None)
        raise ConfigError(
            f"task.split is {self.split!r}, but the store's splits are {', '.join(about.splits) or 'none'}"
        )

    def _metric(self, kind: TargetKind, about: NodeType | Relation) -> str:
        metric = self.metric or METRICS[kind][0]
        if ("hits@K" if hits_at(metric) else metric.lower()) not in METRICS[kind]:
            raise ConfigError(f"task.metric is {metric!r}, but this {self.name} has {', '.join(METRICS[kind])}")
        if kind == "class" and metric.lower() in RANKED and len(about.classes) != 2:
            raise ConfigError(
                f"task.metric={metric} needs exactly two classes, and {about.name!r} has {len(about.classes)}"
            )
        return metric.lower()

    def _refuse_unused(self, kind: TargetKind) -> None:
        applies = dict.fromkeys(_OF_LINKS, kind == "link") | dict.fromkeys(("relations", "decoder"), self.on_edges)
        applies |= {"node_type": self.level == "node", "class_weights": kind in ("class", "multi")}
        applies["baseline"] = self.name == "graph_regression"
        for key in (key for key, used in applies.items() if not used and getattr(self, key) is not None):
            raise ConfigError(f"task.{key} does not apply to {self.name}")
        if self.level == "edge" and self.decoder == "dot":
            raise ConfigError(f"task.decoder=dot only scores links; {self.name} takes mlp or distmult")

    def _of_links(self, manifest: Manifest, relations: list[Any], metric: str | None, timed: bool) -> dict[str, Any]:
        for relation in relations:
            if relation.reverse_of or relation.name == EXPANDER:
                raise ConfigError(f"task.relations names {relation.name!r}, which the store added to those given")
        many = max(manifest.node_type(kind).count for r in relations for kind in r.key[::2]) > MOST_TO_RANK_ALL
        defaults = {
            "decoder": "dot" if len(relations) == 1 else "distmult",
            "negatives": "uniform",
            "negative_count": 4 if timed else 128,
            "candidates": 20 if timed else 1000 if many else None,
            "target_share": 0.2,
            "loss": "binary" if metric == "roc_auc" else "softmax",
        }
        return {key: getattr(self, key) or value for key, value in defaults.items()}


def hits_at(metric: str) -> int | None:
    name, _, k = metric.lower().partition("@")
    return int(k) if name == "hits" and k.isascii() and k.isdigit() and k[0] != "0" and len(k) < 10 else None


def _name(manifest: Manifest) -> str:
    levels = {"node": manifest.node_types, "graph": filter(None, [manifest.graphs]), "edge": manifest.relations}
    for level, tables in levels.items():
        if kinds := {about.label for about in tables if about.label}:
            return f"{level}_{'regression' if kinds == {'number'} else 'classification'}"
    raise ConfigError(
        "the store has no labels; set data.nodes.<type>.label and partition again, or set task.name=link_prediction"
    )


def _relations(manifest: Manifest, level: Level) -> list[str]:
    """Of those that the user gave: the labelled ones or, to predict links, those with a split, if any has one."""
    reverses = {reverse_of(manifest, index) for index in range(len(manifest.relations))}
    given = [r for index, r in enumerate(manifest.relations) if index not in reverses and r.name != EXPANDER]
    found = [r for r in given if r.label] if level == "edge" else [r for r in given if r.splits] or given
    if not found:
        raise ConfigError("the edges have no labels; set data.edges.<relation>.label and partition again")
    return ["__".join(relation.key) for relation in found]


def _check_labels(tables: list[NodeType | Relation], kind: TargetKind) -> None:
    about = tables[0]
    if not about.label:
        raise ConfigError(f"{about.name!r} has no labels; name a `label` column of its table and partition again")
    for other in tables[1:]:
        if (other.label, other.classes, other.features) != (about.label, about.classes, about.features):
            raise ConfigError(f"{about.name!r} and {other.name!r} differ in labels or features; set task.relations")
    if kind == "number" and about.label == "class" and any(isinstance(name, str) for name in about.classes):
        raise ConfigError(f"the labels of {about.name!r} are words, such as {about.classes[-1]!r:.80}, not numbers")
    if kind == "class" and about.label == "number":
        raise ConfigError(f"the labels of {about.name!r} are fractional numbers, not classes; regression takes them")
    if kind == "class" and len(about.classes) < 2:
        raise ConfigError(f"classification needs at least two classes, and {about.name!r} has {len(about.classes)}")
