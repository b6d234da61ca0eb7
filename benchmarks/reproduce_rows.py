"""The rows of `make reproduce`: a config each, with the scores that count as reproduced."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.baselines import Baseline, cora_text, events, formula1, movielens
from benchmarks.baselines.cora import probe_cora_features

Floor = float | Literal["baseline"] | None
"""The worst mean that counts as reproduced, as the metric is shown. With "baseline", it must beat every baseline."""


@dataclass(frozen=True)
class Score:
    """One figure of a run's metrics.json."""

    metric: str
    floor: Floor
    published: str = ""


@dataclass(frozen=True)
class Row:
    """A config to train several times. Any of its paths that starts with `data/` is looked for in the data's folder."""

    config: str
    floor: Floor
    """For the config's `task.metric`."""
    published: str = ""
    runs: int = 3
    vary: str = ""
    """A key that follows the run's number, as the seed does."""
    variant: str = ""
    arguments: str = ""
    also: tuple[Score, ...] = ()
    """Further metrics of the same runs."""
    baseline: Baseline | None = None
    """It is computed once, however many rows name it."""
    metric: str = ""
    """The key of the test metrics that `floor` is for, if it is not `task.metric`."""
    fetched: Path | None = None
    """A file that the Makefile downloads for it. Without that file the row is left out."""

    @property
    def name(self) -> str:
        return f"{self.config} {self.variant}".strip()


_SPLIT = "task.split=split_{}"
_FOLD = "task.fold={}"
_SUBGRAPHS = "sampler.subgraph_nodes=1400 train.epochs=100"
ROWS = [
    Row("cora_gcn", None, "81.5", variant="full", arguments="sampler.name=full"),
    Row("cora_gcn", None, variant="neighbor"),
    Row("cora_gcn", None, variant="labor", arguments="sampler.name=labor"),
    Row("cora_gcn", None, variant="shadow", arguments="sampler.name=shadow"),
    Row("cora_gcn", None, variant="cluster", arguments=f"sampler.name=cluster {_SUBGRAPHS}"),
    *(
        Row(
            "cora_gcn",
            None,
            variant=f"saint {method}",
            arguments=f"sampler.name=saint sampler.method={method} {_SUBGRAPHS}",
        )
        for method in ("node", "edge", "walk")
    ),
    Row("cora_gat", 82, "83.0", metric="accuracy"),
    Row("cora_appnp", 82.7, "83.7", metric="accuracy"),
    Row("cora_gcnii", 84.5, "85.5", metric="accuracy"),
    Row("cora_sgformer", 83, "84.5", metric="accuracy"),
    Row("cora_links", 90),
    Row("cora_dgi", 80, "82.3", baseline=probe_cora_features),
    Row("cora_bgrl", 80, baseline=probe_cora_features),
    Row("cora_graphmae", 80, baseline=probe_cora_features),
    Row("cora_text", 90.5, baseline=cora_text.compute_baselines),
    Row("cora_text_sentences", 88, baseline=cora_text.compute_baselines),
    Row("minesweeper_sage", 92.5, "93.5", vary=_SPLIT),
    Row("minesweeper_polynormer", 96, vary=_SPLIT),
    Row("actor_gprgnn", 34, "34.6", vary=_SPLIT),
    Row("chameleon_gcn", 40, "41.3", 10, _SPLIT),
    Row("imdb_rgcn", 48, "48.5"),
    Row("imdb_han", 55, "57.8"),
    Row("acm_hgt", 86),
    Row("wn18rr_distmult", 0.33, "0.416"),
    Row("wn18rr_rgcn", 0.44, "0.479", 2),
    Row("proteins_gin", 72, "74.1", 10, _FOLD),
    Row("exp_cin", 95),
    Row("exp_cin", None, "50", variant="as gin", arguments="model.name=gin"),
    Row("esol_gine", 1.0),
    Row("qm7_schnet", 10),
    Row("formula1_dnf", 82, baseline=formula1.predict_failures),
    Row("formula1_position", 2.8, baseline=formula1.predict_places),
    Row("bitcoin_otc", 54, also=(Score("brier", 0.105),), baseline=events.predict_negative_ratings),
    Row("college_messages", "baseline", baseline=events.rank_by_recency),
    Row("movielens_lightgcn", 0.12, baseline=movielens.recommend_movies, fetched=movielens.RATINGS),
]
