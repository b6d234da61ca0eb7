"""Bootstrapped Graph Latents (Thakoor et al., 2022)."""

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from launch.tasks.encoder import Encoder, EncoderSpec
from launch.tasks.heads import select_examples
from launch.tasks.pretext.base import Pretext, view_key
from partition.mixing import fractions
from sampling.batch import Batch
from sampling.corruptions import drop_edges
from sampling.loader import Loader
from unified import Model
from unified.slots.maps import glorot
from unified.slots.norms import BatchNorm

_EDGES, _FEATURES = range(2)  # streams of randomness


class BGRL(Pretext):
    """Predicts, from a node's embedding in one view, what a slowly following copy of the encoder gives in another.

        loss = 2 - cos(predictor(online(view 1)), target(view 2)) - cos(predictor(online(view 2)), target(view 1))
        target's weights = momentum * target's weights + (1 - momentum) * online weights, after each step

    A view lacks some of the edges, and some columns of all the features. Unlike the paper's, the two views have the
    same rates, and the target starts as a copy. Both encoders read the same learnable embeddings.
    """

    task_defaults: ClassVar[dict[str, float]] = {"edge_drop": 0.7, "feature_drop": 0.6, "momentum": 0.9}
    architecture: ClassVar[dict[str, Any]] = {"name": "sgc"}
    model_defaults: ClassVar[dict[str, Any]] = {"hidden": 256, "dropout": 0.0, "norm": "batch"}
    train_defaults: ClassVar[dict[str, Any]] = {"lr": 0.01, "patience": 10}

    def __init__(self, config: Any, encoder: EncoderSpec) -> None:
        super().__init__(config, encoder)
        width = encoder.width
        self.predictor = nn.Sequential(glorot(width, 2 * width, True), nn.PReLU(), glorot(2 * width, width, True))
        _freeze_bias_before_batch_norm(encoder.module)
        self.target = copy.deepcopy(encoder.module).requires_grad_(False)
        self._input_widths = encoder.input_widths
        self._decay_steps = encoder.decay_steps

    def draw_views(self, loader: Loader, batch: Batch, step: int) -> Batch:
        batch = loader.sample_and_fetch(batch, step)
        views = {}
        for number, name in enumerate(("first", "second")):
            edge_key = view_key(loader, step, number, _EDGES)
            blocks = drop_edges(loader.graph, batch, self.config.edge_drop, edge_key)
            kept_columns = {}
            for index, (ntype, width) in enumerate(self._input_widths.items()):
                chances = fractions(view_key(loader, step, number, _FEATURES, index), np.arange(width))
                kept_columns[ntype] = torch.from_numpy(chances >= self.config.feature_drop)
            views[name] = Batch(batch.examples, {}, blocks=blocks, masks=kept_columns)
        return replace(batch, views=views, step=step)

    def forward(self, encode: Encoder, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.training:
            self._update_target(encode.module, batch.step)
        first, second = map(self.predictor, _embed_views(encode, batch))
        with torch.no_grad():
            first_target, second_target = _embed_views(encode.using(self.target), batch)
        losses = 2 - cosine_similarity(first, second_target) - cosine_similarity(second, first_target)
        return losses, torch.ones_like(losses)

    @torch.no_grad()
    def _update_target(self, online: nn.Module, step: int) -> None:
        """Makes the update that follows the step before this one. In the first step the target becomes a copy."""
        share = 1 - self.config.momentum
        if self._decay_steps:  # The momentum rises to 1 along a cosine, while the learning rate falls.
            share *= (1 + math.cos(math.pi * min(1, step / self._decay_steps))) / 2
        weights: list[Tensor] = list(online.parameters())
        if weights:
            torch._foreach_lerp_(list(self.target.parameters()), weights, share if step else 1.0)
        for target_buffer, buffer in zip(self.target.buffers(), online.buffers(), strict=True):
            target_buffer.copy_(buffer)


def _freeze_bias_before_batch_norm(module: nn.Module) -> None:
    """The norm takes the last layer's bias away again, so that its gradient is only rounding error.

    Adam would magnify that into steps, and the embeddings would depend on the number of ranks.
    """
    if isinstance(module, Model) and any(isinstance(norm, BatchNorm) for norm in module.steps[-1].between.norms):
        for ntype in module.domain.schema.node_types:
            *_, update = module.layers[-1].fillings_for(ntype)
            if update.closing is not None:
                update.closing.bias.requires_grad_(False)


def _embed_views(encode: Encoder, batch: Batch) -> list[Tensor]:
    """Returns the examples' embeddings in each view."""
    inputs = encode.prepare_inputs(batch)
    embeddings = []
    for view in batch.views.values():
        masked_inputs = {ntype: rows * view.masks[ntype] for ntype, rows in inputs.items()}
        embeddings.append(select_examples(encode(replace(batch, blocks=view.blocks), masked_inputs), batch))
    return embeddings
