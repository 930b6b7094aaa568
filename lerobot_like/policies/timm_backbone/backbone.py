"""A timm model as a backbone. Its layout and its unused parameters are found by running it once."""

import math
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lerobot_like.errors import InputError, first_line
from lerobot_like.policies.timm_backbone.config import TimmModel
from lerobot_like.policies.timm_backbone.registry import data_config, resolved_name
from lerobot_like.utils import hub
from lerobot_like.utils.console import log
from lerobot_like.utils.images import resize

_MAX_PREFIX_TOKENS = 9  # A class token and registers.
_CALIBRATION_IMAGES = 8
_SMALL_SCALE = 0.1
_RANDOM = "random weights (--policy.pretrained_backbone_weights=default loads its own)"


class TimmBackbone(nn.Module):
    """Maps normalized images of any size to a feature map, (B, num_features, *grid)."""

    @torch.inference_mode(False)
    def __init__(self, spec: TimmModel) -> None:
        super().__init__()
        self._spec, self._name, config = spec, resolved_name(spec), data_config(spec)
        self.input_size: tuple[int, ...] = spec.input_size or tuple(config.input_size[1:])
        self._options = {"img_size": self.input_size} if spec.input_size and config.fixed_input_size else {}
        try:
            self.model = self._create(pretrained=False)
            # The call has to go through the module, where ZeRO-3 gathers its own parameters.
            self.model.forward = self.model.forward_features
            for conv in filter(lambda module: isinstance(module, nn.Conv2d), self.model.modules()):
                conv.to(memory_format=torch.channels_last)
            self.eval()
            self._probe()
        except InputError:
            raise
        except Exception as error:  # Each family of models has its own limits, and its own way to fail.
            size = "x".join(map(str, self.input_size))
            raise InputError(
                f"timm/{self._name} cannot encode RGB images of {size}: {first_line(error)}. Change "
                "--policy.backbone_input_size, or use another model."
            ) from error
        if spec.freeze_batch_norm:
            for norm in self._batch_norms():
                for parameter in norm.parameters():
                    parameter.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """The model always computes as at inference: no dropout, no stochastic depth and no statistics of a batch."""
        self.training = mode
        self.model.eval()
        for module in self.model.modules():
            if hasattr(module, "attention_bias_cache"):  # At inference, these would keep using their first weights.
                module.training = True
            elif isinstance(module, _BatchNorm) and not self._spec.freeze_batch_norm:
                module.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        features = self._features(resize(images, self.input_size))
        if features.ndim == 4:
            return features.movedim(-1, 1) if self._is_channels_last else features
        return features[:, -math.prod(self.grid) :].transpose(1, 2).unflatten(2, self.grid)

    def initialize(self) -> None:
        """Give a new run's backbone its published weights, or make its random ones fit for a frozen BatchNorm."""
        if self._spec.is_pretrained:
            self._load_pretrained()
        elif self._spec.freeze_batch_norm and self._batch_norms():
            self._calibrate()
        weights = "pretrained weights" if self._spec.is_pretrained else _RANDOM
        log.info(f"backbone: timm/{self._name} at {'x'.join(map(str, self.input_size))}, with {weights}")

    def _create(self, pretrained: bool) -> Any:
        import timm

        return timm.create_model(self._name, pretrained, num_classes=0, **self._options)  # type: ignore[arg-type]

    def _features(self, images: Tensor) -> Tensor:
        features = self.model(images)
        return features if isinstance(features, Tensor) else features[-1]  # Of several scales, the coarsest.

    def _batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.model.modules() if isinstance(module, _BatchNorm)]

    def _probe(self) -> None:
        """Find the features' layout, and freeze what they do not depend on, such as a head. DDP would wait for it."""
        images = torch.zeros(1, *self.input_size, 3).movedim(-1, 1)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            features = self._features(images)
        used = set(map(id, _leaves(features)))
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter.requires_grad and id(parameter) in used)
        self._is_channels_last = features.ndim == 3 or getattr(self.model, "output_fmt", None) == "NHWC"
        self._is_channels_last |= features.shape[1] != self.model.num_features == features.shape[-1]
        _, self.num_features, *sides = features.movedim(-1, 1).shape if self._is_channels_last else features.shape
        self.grid = tuple(sides) if len(sides) == 2 else self._grid_of(*sides)

    def _grid_of(self, n_tokens: int) -> tuple[int, ...]:
        """Return the rows and columns of a transformer's patches, which follow its class token and registers."""
        strides = range(1, max(self.input_size) + 1)
        grids = [tuple(cut(side / s) for side in self.input_size) for s in strides for cut in (math.floor, math.ceil)]
        fitting = [grid for grid in grids if min(grid) and 0 <= n_tokens - math.prod(grid) <= _MAX_PREFIX_TOKENS]
        n_patches = n_tokens - getattr(self.model, "num_prefix_tokens", 0)
        return min(fitting, key=lambda grid: abs(math.prod(grid) - n_patches))

    def _load_pretrained(self) -> None:
        try:
            with hub.transferring():
                pretrained = self._create(pretrained=True)
        except Exception as error:  # The hub's client raises many types, which differ between its versions.
            raise InputError(
                f"cannot get the backbone weights timm/{self._name}: {first_line(error)}. Check the name and the "
                "connection, or start from random weights with --policy.pretrained_backbone_weights=null."
            ) from error
        self.model.load_state_dict(pretrained.state_dict())

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Take the statistics from smooth noise. With none, a deep network's features would vanish or explode."""
        momenta = {norm: norm.momentum for norm in self._batch_norms()}
        for norm in momenta:
            norm.training, norm.momentum = True, 1.0
            if norm.affine and not norm.weight.any():  # A frozen scale of zero would disable its block for good.
                norm.weight.fill_(_SMALL_SCALE)
        self.model(F.interpolate(torch.randn(_CALIBRATION_IMAGES, 3, 16, 16), self.input_size))
        for norm, momentum in momenta.items():
            norm.training, norm.momentum = False, momentum


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """Yield the tensors that a backward pass from `output` would give a gradient."""
    seen, nodes = set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
