"""From `--policy.url` and what its server says of itself to an evaluation's config. Imports no torch."""

import dataclasses
import pkgutil
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lerobot_like.config.commands import EvalCommandConfig
from lerobot_like.config.load import settled_env
from lerobot_like.config.merge import Values, group_in, merge
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Feature, Windows, renamed
from lerobot_like.policies.config import MAX_UNITS, PolicyConfig, Recipe
from lerobot_like.serving import protocol
from lerobot_like.serving.connection import Connection, ServerGone
from lerobot_like.utils.console import log
from lerobot_like.utils.flag_text import is_null
from lerobot_like.utils.settings import Composite, build, flatten, setting, text_of

TIMEOUT_S = 300.0  # A server may compile its policy at the first request.

_FLAGS = ("url", "n_action_steps", "temporal_ensemble_coeff")


@dataclass
class ServedConfig(PolicyConfig, Composite):
    """What is known of a served policy. Its features are the environment's, at the sizes that the server asks for."""

    url: str = ""
    n_action_steps: int | None = setting(None, "By default the server's, or else all.", at_least=1, at_most=MAX_UNITS)
    temporal_ensemble_coeff: float | None = None
    chunk_size: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # Empty unless the server is ours.

    @property
    def uses_language(self) -> bool:
        """Another server may read the `prompt`, so it gets one."""
        return not self.metadata or self.metadata["tasks"] is not None

    def can_read(self, key: str, feature: Feature) -> bool:
        return True

    def steps_per_plan(self) -> int:
        return self.n_action_steps or self.chunk_size or MAX_UNITS

    def chunk_length(self) -> int | None:
        return self.chunk_size

    def windows(self) -> Windows:
        return {}

    def recipe(self) -> Recipe:
        raise InputError("a served policy cannot be trained. Give its checkpoint as --policy.path.")

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.evaluation.served.policy:ServedPolicy")(self)

    def to_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FLAGS}


def resolve_served(asked: Values, flags: Values) -> EvalCommandConfig:
    """`flags` is the command line's part of `asked`."""
    own, others = _policy_flags(asked), {name: value for name, value in asked.items() if name != "policy"}
    build(EvalCommandConfig, {name: value for name, value in others.items() if name != "env"})  # A typo shows first.
    try:
        connection = Connection(text_of(own["url"], "policy.url"), None, TIMEOUT_S)
    except ServerGone as error:
        raise InputError(str(error)) from None
    with connection:
        metadata = connection.metadata if connection.is_ours else {}
        config = build(EvalCommandConfig, merge(_remembered(metadata), others))
        if (env := settled_env(config.env, flags)) is None:
            raise InputError("the server remembers no environment. Name one, as in --env.type=aloha --env.task=TASK.")
        defaults = {name: metadata[name] for name in ("chunk_size", *_FLAGS[1:]) if name in metadata}
        policy = build(ServedConfig, defaults | own | {"url": connection.url, "device": "cpu"}, "policy.")
        policy = _fitted(dataclasses.replace(policy, metadata=metadata), env, config.rename_map)
        if config.eval.inference_delay and not metadata:
            policy.chunk_size = len(connection.infer(_blank_request(policy)).actions)
            if config.eval.real_time_chunking:
                log.warning(f"this server takes no {protocol.COMMITTED_ACTIONS}, so its chunks are switched plainly.")
                config = dataclasses.replace(config, eval=dataclasses.replace(config.eval, real_time_chunking=False))
    if policy.temporal_ensemble_coeff is not None and policy.n_action_steps != 1:
        raise InputError("temporal ensembling needs a chunk at every step. Set --policy.n_action_steps=1.")
    return dataclasses.replace(config, policy=policy, env=env)


def _policy_flags(asked: Values) -> Values:
    for flag, value in flatten(asked):
        if flag.startswith("dataset.") and flag.partition(".")[2] in ("root", "repo_id") and not is_null(value):
            raise InputError(f"a served policy is scored in a simulator. For --{flag}, give its --policy.path.")
    own = group_in(asked, "policy")
    for name, value in own.items():
        if name not in _FLAGS and not is_null(value):
            raise InputError(f"--policy.{name} does not apply with --policy.url, whose server has the policy. Drop it.")
    return {name: value for name, value in own.items() if name in _FLAGS}


def _remembered(metadata: Values) -> Values:
    """A server is trusted as far as a stranger's checkpoint is: with the environment and the seeds, and no more."""
    remembered = group_in(metadata, "remembered")
    return {"env": remembered.get("env"), "eval": {"seen_seeds": group_in(remembered, "eval").get("seen_seeds", [])}}


def _fitted(policy: ServedConfig, env: EnvConfig, rename_map: dict[str, str]) -> ServedConfig:
    """A key that the environment lacks is left to the server, which may take it under another name."""
    offered, metadata = renamed(env.features(), rename_map), policy.metadata
    action = offered.pop(ACTION)
    if metadata:
        action = Feature("ACTION", (len(metadata["joint_names"]),))
        read = {key: each for key, each in metadata["inputs"].items() if key in offered}
        offered = {key: _at_served_size(offered[key], each) for key, each in read.items()} or offered
    return dataclasses.replace(
        policy,
        input_features=offered,
        output_features={ACTION: action},
        normalization_mapping=dict.fromkeys(policy.normalization_mapping, "IDENTITY"),
        rename_map=rename_map,
    )


def _at_served_size(feature: Feature, served: Values) -> Feature:
    is_flattened = len(served["shape"]) != len(feature.shape)
    return feature if served["any_size"] or is_flattened else Feature(feature.type, tuple(served["shape"]))


def _blank_request(policy: ServedConfig) -> dict[str, Any]:
    """Another server's chunk size shows only in a reply."""
    request: dict[str, Any] = {protocol.PROMPT: "wait"}
    for key, feature in policy.input_features.items():
        is_image = feature.type == "VISUAL"
        request[key] = np.zeros((*feature.shape[1:], 3), np.uint8) if is_image else np.zeros(feature.shape, np.float32)
    return request
