"""Made-up requests that take each path through the policy once, so that no robot waits for a first call's set-up."""

from collections.abc import Iterator, Mapping

import numpy as np

from lerobot_like.serving import protocol
from lerobot_like.serving.predictor import Predictor
from lerobot_like.utils.observations import Input


def warm_up_messages(predictor: Predictor, inputs: Mapping[str, Input], max_batch_size: int) -> Iterator[list[bytes]]:
    """Yield batches. A compiled policy compiles again at its second batch size, and then takes any."""
    description = predictor.description
    request: dict[str, object] = {protocol.SEED: 0}
    for key, each in inputs.items():
        if each.type == "image":  # Channels last, as cameras give them. The layout picks the kernels.
            request[key] = np.zeros((description.n_obs_steps, *each.shape[1:], each.shape[0]), np.uint8)
        else:
            request[key] = np.zeros((description.n_obs_steps, *each.shape), np.float32)
    if predictor.known_tasks:
        request[protocol.PROMPT] = predictor.known_tasks.sentences[0]
    plain = protocol.pack(request)
    yield [plain]
    if predictor.can_batch and max_batch_size > 1:
        yield [plain, plain]
    if predictor.inpaints and description.chunk_size > 1:
        yield [protocol.pack(request | {protocol.COMMITTED_ACTIONS: np.zeros((1, len(description.joint_names)))})]
    yield [plain]
