"""The `serve` command. An ONNX export is served without torch."""

import gc
from contextlib import ExitStack
from pathlib import Path

from lerobot_like.config.load import remembered_evaluation
from lerobot_like.errors import Stopped
from lerobot_like.policies.onnx.folder import find_export
from lerobot_like.runtime.launcher import World
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.serving import access, protocol
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.predictor import ExportPredictor, Predictor
from lerobot_like.serving.server import Server
from lerobot_like.utils import heartbeat
from lerobot_like.utils.console import log


def serve(config: ServeConfig) -> None:
    """Serve until a signal comes, and then raise Stopped."""
    key, path, stop = protocol.api_key(), config.policy.path, StopRequest()
    assert path is not None
    with ExitStack() as stack:
        host = access.checked_host(config.host, key, config.allow_no_key)
        listener = stack.enter_context(access.bind(host, config.port))
        if folder := find_export(path):
            predictor: Predictor = ExportPredictor(folder, config.num_threads)
        else:
            predictor = _load_checkpoint(config, path, stack)
        server = Server(predictor, config, key)
        with heartbeat.activity("warming up", heartbeat.Liveness.WORK):
            server.warm_up()
        gc.freeze()  # Searching all that torch has imported for cycles would stall the robots for a tenth of a second.
        stack.callback(gc.unfreeze)
        with stop.catching_signals(), heartbeat.activity("serving", heartbeat.Liveness.ALWAYS):
            url = access.listen(listener)
            needs = f", to clients with the key in {protocol.KEY_VARIABLE}" if key else ""
            log.info(f"serving {path} ({predictor.description.type}) at {url}{needs}")
            server.run(listener, stop)
    raise Stopped(stop.signal_number)


def _load_checkpoint(config: ServeConfig, folder: Path, stack: ExitStack) -> Predictor:
    import torch

    from lerobot_like.backends.device_env import choose_device, without_tf32
    from lerobot_like.policies.storage import restore_policy
    from lerobot_like.serving.checkpoint import predictor_for

    device = choose_device(config.policy.device, World())
    stack.enter_context(without_tf32())  # As in evaluation.
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if config.num_threads:
        torch.set_num_threads(config.num_threads)
    return predictor_for(restore_policy(config.policy, folder).to(device), remembered_evaluation(folder))
