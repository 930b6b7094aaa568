"""Serving a torch policy."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.denoising.policy import DenoisingPolicy
from lerobot_like.policies.inference.checks import as_tensor, checked_actions, checked_steps
from lerobot_like.policies.inference.inputs import describe_inputs
from lerobot_like.policies.onnx.describing import describe
from lerobot_like.policies.onnx.description import Description
from lerobot_like.policies.policy import ChunkingPolicy, Policy
from lerobot_like.policies.tdmpc.policy import TDMPCPolicy
from lerobot_like.serving.predictor import Predictor, Request, as_batch
from lerobot_like.serving.protocol import COMMITTED_ACTIONS, PLANNED_ACTIONS
from lerobot_like.utils import seeding
from lerobot_like.utils.observations import Input


def predictor_for(policy: Policy, remembered: dict[str, Any]) -> Predictor:
    if isinstance(policy, TDMPCPolicy):
        return _Planner(policy, describe(policy), remembered)
    if isinstance(policy, ChunkingPolicy) and policy.config.chunk_length():
        return _Chunks(policy, describe(policy), remembered)
    config = policy.config
    one_step = Description(
        type=config.get_choice_name(type(config)),
        fps=config.trained_on.fps if config.trained_on else None,
        inputs=describe_inputs(config),
        n_obs_steps=1,
        noise={},
        joint_names=config.action_names,
        chunk_size=1,
        n_action_steps=1,
    )
    return _PlugIn(policy, one_step, remembered)


class _TorchPredictor(Predictor):
    uses_torch = True

    def __init__(self, policy: Policy, description: Description, remembered: dict[str, Any]) -> None:
        self._policy, self.description, self.remembered = policy, description, remembered
        self.inpaints, self.known_tasks = isinstance(policy, DenoisingPolicy), policy.known_tasks

    def inputs(self, available: Iterable[str]) -> dict[str, Input]:
        return describe_inputs(self._policy.config, available)


class _Chunks(_TorchPredictor):
    """ACT, Diffusion and flow, whose chunk follows from the request alone."""

    _policy: ChunkingPolicy

    def predict(self, requests: Sequence[Request]) -> np.ndarray:
        batch = as_batch(requests)
        if self.inpaints and (overlaps := [each.overlap for each in requests if each.overlap]):
            actions, n_committed = np.concatenate([each.actions for each in overlaps]), overlaps[0].n_committed
            batch |= {COMMITTED_ACTIONS: actions[:, :n_committed], PLANNED_ACTIONS: actions[:, n_committed:]}
        return self._policy.predict_action_chunk(batch).cpu().numpy()


class _Plan(NamedTuple):
    generator: torch.Generator
    mean: Tensor | None  # Of the last plan, (1, ...).


class _Planner(_TorchPredictor):
    """TD-MPC starts each plan from the connection's last, and goes on drawing from the stream of its last seed."""

    _policy: TDMPCPolicy

    @torch.no_grad()
    def predict(self, requests: Sequence[Request]) -> np.ndarray:
        plans = [self._plan_before(request) for request in requests]
        noise = EpisodeNoise(None)
        noise.generators = [plan.generator for plan in plans]
        means = None
        if known := [plan.mean for plan in plans if plan.mean is not None]:  # A first plan starts from zeros.
            means = torch.cat([torch.zeros_like(known[0]) if plan.mean is None else plan.mean for plan in plans])
        steps, _ = checked_steps(as_batch(requests), self._policy.config, 1)
        chunk = self._policy.predict_chunk([self._policy.normalize_checked(step) for step in steps], noise, means)
        actions = checked_actions(chunk.actions).cpu().numpy()
        for row, (request, plan) in enumerate(zip(requests, plans, strict=True)):
            mean = None if chunk.warm_start is None else chunk.warm_start[row : row + 1].clone()
            request.session.state = _Plan(plan.generator, mean)
        return actions

    def _plan_before(self, request: Request) -> _Plan:
        """The generator is a copy, so that a batch that fails has drawn nothing."""
        generator, last = torch.Generator(), request.session.state
        if request.seed is not None:
            generator.manual_seed(seeding.derived_seed(request.seed, seeding.Stream.ACTING))  # As `reset` does.
        elif last is None:
            generator.seed()
        else:
            generator.set_state(last.generator.get_state())
        return _Plan(generator, None if last is None or request.resets else last.mean)


class _PlugIn(_TorchPredictor):
    """It has only `select_action`, which may keep state. So each connection has a copy, and a request is one step."""

    can_batch = False

    @torch.no_grad()
    def predict(self, requests: Sequence[Request]) -> np.ndarray:
        (request,) = requests
        policy = request.session.state
        if policy is None:
            policy = copy.deepcopy(self._policy, {id(each): each for each in self._policy.parameters()})
        if request.session.state is None or request.resets:
            policy.reset(None if request.seed is None else [request.seed])
        request.session.state = policy
        observation = {key: as_tensor(values) for key, values in as_batch(requests).items()}
        return checked_actions(policy.select_action(observation)[:, None]).cpu().float().numpy()
