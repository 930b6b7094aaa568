"""The flags of `serve`. Imports no torch."""

import dataclasses
from dataclasses import dataclass, field

from lerobot_like.config.merge import Values, group_in, merge, read_config, take_config_path
from lerobot_like.errors import InputError
from lerobot_like.policies import ACTConfig, PolicyConfig
from lerobot_like.policies.locate import find_policy, read_policy_settings
from lerobot_like.policies.onnx.folder import find_export
from lerobot_like.utils.flag_text import is_null
from lerobot_like.utils.settings import build, setting, text_of


@dataclass(frozen=True)
class LimitsConfig:
    """Limits on the actions, in their own units. Each is one number, or a list with one for each dimension."""

    low: float | list[float] | None = setting(None, "The lowest action.")
    high: float | list[float] | None = setting(None, "The highest action.")
    max_change: float | list[float] | None = setting(None, "The largest change from one step to the next.", above=0)
    from_state: bool = setting(False, "Where the previous action is unknown, take observation.state for it.")


@dataclass(frozen=True)
class ServeConfig:
    """Serve a policy to robots, over openpi's WebSocket protocol."""

    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs LEROBOT_LIKE_API_KEY.")
    port: int = setting(8000, "The port. 0 takes a free one.", at_least=0, at_most=65535)
    allow_no_key: bool = setting(False, "Listen on another address without a key, open to anyone who can reach it.")
    rename_map: dict[str, str] = setting({}, "From the robot's keys to the policy's: '{state: observation.state}'.")
    default_prompt: str | None = setting(None, "The task's text, for requests that bring none.")
    max_connections: int = setting(64, "The most clients at a time.", at_least=1, at_most=10_000)
    max_message_mb: int = setting(128, "The largest request, in MiB.", at_least=1, at_most=2047)
    max_batch_size: int = setting(16, "The most requests in one forward pass.", at_least=1, at_most=10_000)
    num_threads: int | None = setting(None, "The policy's CPU threads. By default all cores.", at_least=1, at_most=1024)

    policy: PolicyConfig = field(default_factory=ACTConfig)
    limits: LimitsConfig = field(default_factory=LimitsConfig)


def resolve_serve(flags: Values) -> ServeConfig:
    flags = dict(flags)
    asked = merge(read_config(take_config_path(flags)), flags)
    policy = group_in(asked, "policy")
    if is_null(policy.get("path")):
        build(ServeConfig, asked)  # A mistyped flag is the likelier cause.
        raise InputError("there is no policy to serve. Set --policy.path to a run, a checkpoint or an ONNX export.")
    path = text_of(policy["path"], "policy.path")
    if folder := find_export(path):
        for name, value in policy.items():
            if name != "path" and (name, value) != ("device", "cpu"):
                raise InputError(
                    f"an ONNX export runs on the CPU as it was exported, so --policy.{name} cannot change it. Drop "
                    "it, or serve the checkpoint."
                )
    else:
        folder = find_policy(path)
        asked = merge({"policy": read_policy_settings(folder)}, asked)
    config = build(ServeConfig, asked)
    if config.limits.from_state and config.limits.max_change is None:
        raise InputError("--limits.from_state says where --limits.max_change starts from. Set that too, or drop it.")
    return dataclasses.replace(config, policy=dataclasses.replace(config.policy, path=folder))
