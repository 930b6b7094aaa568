"""What the server sends: its metadata, and for each request a chunk that is fitted and held within the limits."""

from collections.abc import Mapping
from typing import Any

from lerobot_like.serving import protocol
from lerobot_like.serving.batcher import Prediction
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.limits import ActionLimits
from lerobot_like.serving.notices import Notices
from lerobot_like.serving.predictor import Predictor, Request
from lerobot_like.utils.observations import Input

_MAX_LISTED_TASKS = 1000
_LIMIT_FLAGS = {"range": "--limits.low and --limits.high", "change": "--limits.max_change"}


class ReplyWriter:
    def __init__(self, predictor: Predictor, config: ServeConfig, notices: Notices) -> None:
        self._predictor, self._config, self._notices = predictor, config, notices
        self._description = description = predictor.description
        bounds = {name: getattr(config.limits, name) for name in ("low", "high", "max_change")}
        self._bounds = {name: bound for name, bound in bounds.items() if bound is not None}
        self._limits = ActionLimits(len(description.joint_names), **self._bounds)

    def metadata(self, inputs: Mapping[str, Input]) -> dict[str, Any]:
        """A reply has one action for each control step, so a policy's action repeats are counted in."""
        predictor, description = self._predictor, self._description
        return {
            "server": protocol.SERVER_NAME,
            "format_version": protocol.FORMAT_VERSION,
            "type": description.type,
            "fps": description.fps,
            "inputs": {
                key: {"type": each.type, "shape": each.shape, "any_size": each.any_size} for key, each in inputs.items()
            },
            "n_obs_steps": description.n_obs_steps,
            "noise": description.noise,
            "tasks": predictor.known_tasks and predictor.known_tasks.sentences[:_MAX_LISTED_TASKS],
            "joint_names": description.joint_names,
            "chunk_size": description.chunk_size * description.n_action_repeats,
            "n_action_steps": description.n_action_steps * description.n_action_repeats,
            "temporal_ensemble_coeff": description.temporal_ensemble_coeff,
            protocol.COMMITTED_ACTIONS: "inpainted" if predictor.inpaints else "blended",
            "limits": self._bounds,
            "max_message_bytes": self._config.max_message_mb * 2**20,
            "remembered": predictor.remembered,
        }

    def write(self, request: Request, prediction: Prediction) -> bytes:
        """Only `actions` is an array, since openpi's ActionChunkBroker takes a row of every array at each step."""
        actions = prediction.actions.repeat(self._description.n_action_repeats, axis=0)
        if request.overlap and not self._predictor.inpaints:
            actions = request.overlap.blended(actions[None])[0]
            self._note_blending()
        reply: dict[str, Any] = {}
        if self._bounds:
            actions, acted = self._limits.hold(actions, request.previous_action)
            self._note_limits(request, acted)
            reply |= {"limited": acted} if acted else {}
        timing = {"infer_ms": 1000 * prediction.seconds, "batch_size": prediction.batch_size}
        return protocol.pack({"actions": actions, "server_timing": timing, **reply})

    def _note_blending(self) -> None:
        if self._description.noise:
            self._notices.warn(
                "blending",
                f"an ONNX export cannot inpaint, which takes gradients, so its chunks are blended into "
                f"{protocol.COMMITTED_ACTIONS} instead. For real-time chunking, serve the checkpoint.",
                repeats=False,
            )

    def _note_limits(self, request: Request, acted: Mapping[str, list[int]]) -> None:
        for limit, dimensions in acted.items():
            joints = ", ".join(self._description.joint_names[dimension] for dimension in dimensions)
            self._notices.warn(limit, f"{_LIMIT_FLAGS[limit]} held back {joints} for {request.session.client}.")
        is_unanchored = request.previous_action is None and not (request.overlap and request.overlap.n_committed)
        if self._limits.limits_change and is_unanchored and not request.resets:
            self._notices.warn(
                "first step",
                f"--limits.max_change cannot hold a chunk's first action, since the request does not say what came "
                f"before. Send {protocol.PREVIOUS_ACTION}, or if actions are positions, add --limits.from_state=true.",
            )
