"""A built-in policy's `Description`, for its export and for a server. It needs no ONNX library."""

import dataclasses

from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.inference.inputs import describe_inputs
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.policies.onnx.description import Description, LanguageEncoder
from lerobot_like.policies.policy import ChunkingPolicy
from lerobot_like.policies.tdmpc.config import TDMPCConfig
from lerobot_like.utils.settings import to_dict

MAX_TASK_NUMBERS = 768_000  # More would take policy.json past the size of JSON that is read.


def describe(policy: ChunkingPolicy) -> Description:
    config, settings = policy.config, to_dict(policy.config)
    data, inputs = config.trained_on, describe_inputs(config)
    names = {key: column.names for key, column in data.recorded.items()} if data else {}
    names |= {key: own for key, own in data.names.items() if key not in data.parts} if data else {}
    description = Description(
        type=settings["type"],
        fps=data.fps if data else None,
        inputs=inputs,
        n_obs_steps=policy.n_obs_steps,
        noise=policy.noise_shapes(),
        joint_names=config.action_names,
        chunk_size=_chunk_size(config),
        n_action_steps=settings["n_action_steps"],
        n_action_repeats=settings.get("n_action_repeats", 1),
        temporal_ensemble_coeff=settings.get("temporal_ensemble_coeff"),
        input_names={config.raw_key(key): own for key, own in names.items() if own and config.raw_key(key) in inputs},
    )
    return _with_tasks(description, policy.known_tasks) if policy.known_tasks else description


def _with_tasks(description: Description, known: KnownTasks) -> Description:
    language, n_listed = known.language, MAX_TASK_NUMBERS // known.language.dim
    # The nearest of only some sentences would be the wrong one. The graph holds them all, and snaps by itself.
    snaps = known.snaps and len(known.sentences) <= n_listed
    return dataclasses.replace(
        description,
        language_encoder=LanguageEncoder(language.name, language.location, language.digest, language.dim, snaps),
        tasks=dict(zip(known.sentences[:n_listed], known.embeddings[:n_listed].tolist(), strict=True)),
    )


def _chunk_size(config: PolicyConfig) -> int:
    if isinstance(config, TDMPCConfig):
        return config.horizon if config.use_mpc else 1
    return config.chunk_length() or 1
