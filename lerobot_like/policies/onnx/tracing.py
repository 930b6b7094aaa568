"""Tracing a policy's `predict_chunk`, with all that comes before it, into an ONNX graph."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from lerobot_like.features import ACTION, Batch
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.denoising.policy import DenoisingPolicy
from lerobot_like.policies.onnx import loop
from lerobot_like.policies.onnx.description import Description
from lerobot_like.policies.policy import ChunkingPolicy
from lerobot_like.utils.observations import NOISE, STEP_NOISE

OPSET = 18  # The first whose Resize antialiases. The lower it is, the more runtimes take the graph.


def trace(policy: ChunkingPolicy, description: Description, example: Batch) -> ir.Model:
    """Return the graph. `example` has a value for each of its inputs, with more than one row."""
    inputs, outputs = dict(example), [ACTION]
    axes = {name: _dynamic_axes(name, values, description) for name, values in example.items()}
    if isinstance(policy, DenoisingPolicy):
        for name in loop.SAMPLE, loop.DENOISED:
            inputs[name], axes[name] = example[NOISE].clone(), axes[NOISE]
        inputs[loop.STEP_INDEX], axes[loop.STEP_INDEX] = torch.tensor(0), {}
        outputs += loop.OUTPUTS
    dynamic_shapes = [dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs]
    with torch.no_grad(), _quiet():
        # While this runs, torch says that it is compiling, so the CPU kernels leave the work to the plain layers.
        program = torch.export.export(
            _Traced(policy, list(inputs), description.n_obs_steps).eval(),
            (list(inputs.values()),),
            dynamic_shapes=(dynamic_shapes,),
            strict=False,
        )
        exported = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
        )
    assert exported is not None
    model = exported.model
    passes.ClearMetadataAndDocStringPass()(model)  # It holds stack traces, with this machine's paths.
    _name_axes(model.graph, axes, description)
    if isinstance(policy, DenoisingPolicy):
        loop.close_loop(model.graph, len(policy.schedule()))
    passes.NameFixPass()(model)
    return model


class _Traced(nn.Module):
    def __init__(self, policy: ChunkingPolicy, names: Sequence[str], n_obs_steps: int) -> None:
        super().__init__()
        self.policy, self._names, self._n_obs_steps = policy, names, n_obs_steps
        self._observation_keys = list(policy.config.raw_shapes())
        if isinstance(policy, DenoisingPolicy):
            self.schedule = nn.Buffer(torch.tensor(policy.schedule(), dtype=torch.float32))

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = dict(zip(self._names, tensors, strict=True))
        steps = [inputs]
        if self._n_obs_steps > 1:
            steps = [
                inputs | {key: inputs[key][:, n] for key in self._observation_keys} for n in range(self._n_obs_steps)
            ]
        history = [self.policy.normalize_checked(step) for step in steps]
        if isinstance(self.policy, DenoisingPolicy):
            return self._with_one_step(self.policy, history, inputs)
        return (self.policy.predict_chunk(history, EpisodeNoise(None)).actions,)

    def _with_one_step(self, policy: DenoisingPolicy, history: list[Batch], inputs: Batch) -> tuple[Tensor, ...]:
        """Run `predict_chunk` with its loop cut open, as `close_loop` expects it."""
        loop_outputs = []

        def sample(cond: Tensor, noise: Tensor, step_noise: Tensor | None = None, denoiser: None = None) -> Tensor:
            index, fresh_noise = inputs[loop.STEP_INDEX][None], None
            if step_noise is not None:  # The last step adds none.
                fresh_noise = F.pad(step_noise, (0, 0, 0, 0, 0, 1)).index_select(1, index)[:, 0]
            step = self.schedule.index_select(0, index)[0].unbind()
            loop_outputs.extend([noise.clone(), policy.denoise_step(inputs[loop.SAMPLE], cond, step, fresh_noise)])
            return inputs[loop.DENOISED]

        cut_open = copy.copy(policy)
        cut_open.sample = sample  # type: ignore[assignment, method-assign]
        noise: dict[str, Any] = {"initial_sample": inputs[NOISE], "step_noise": inputs.get(STEP_NOISE)}
        return cut_open.predict_chunk(history, EpisodeNoise(None), **noise).actions, *loop_outputs


def _dynamic_axes(name: str, values: Tensor, description: Description) -> dict[int, str]:
    if name in description.inputs and description.inputs[name].any_size:  # Cameras may differ in size.
        return {0: "batch", values.ndim - 2: f"{name}.height", values.ndim - 1: f"{name}.width"}
    return {0: "batch"}


def _name_axes(graph: ir.Graph, axes: dict[str, dict[int, str]], description: Description) -> None:
    """Replace torch's symbols. The inner values' shapes are dropped with them, and a runtime infers those again."""
    for node in graph:
        for value in node.outputs:
            value.shape = None
    for value in graph.inputs:
        assert value.name and value.shape is not None
        value.shape = ir.Shape([axes[value.name].get(axis, size) for axis, size in enumerate(value.shape)])
    graph.outputs[0].shape = ir.Shape(["batch", description.chunk_size, len(description.joint_names)])


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of torchvision's operators, which no policy uses."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
