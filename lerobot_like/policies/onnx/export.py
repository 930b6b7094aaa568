"""Writing a policy as `policy.onnx` and `policy.json`."""

import dataclasses
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.denoising.config import DenoisingConfig
from lerobot_like.policies.onnx.agreement import check_agreement, random_inputs
from lerobot_like.policies.onnx.describing import describe
from lerobot_like.policies.onnx.folder import DESCRIPTION_FILE, GRAPH_FILE
from lerobot_like.policies.onnx.runner import ExportedPolicy
from lerobot_like.policies.onnx.support import check_exportable
from lerobot_like.policies.onnx.tracing import trace
from lerobot_like.policies.policy import ChunkingPolicy, Policy
from lerobot_like.policies.storage import restore_policy
from lerobot_like.utils import files
from lerobot_like.utils.console import log

WEIGHTS_FILE = f"{GRAPH_FILE}.data"
MAX_INLINE_BYTES = 2**31 - 2**26  # A protobuf message holds 2 GiB, and the nodes need some of that.

_TRACED_BATCH_SIZE = 3  # Not 1, which torch would take for a constant, and not a size that is checked.
_TRACED_IMAGE_SCALE = 1.3  # At the size of training, a resize would be traced as no operation.


def export_checkpoint(config: PolicyConfig, folder: Path, remembered: dict[str, Any]) -> float:
    """Export the policy at `config.path`, as `export_policy` does."""
    assert config.path is not None
    checkpoint = config.path
    if isinstance(config, DenoisingConfig):
        config = dataclasses.replace(config, compile_model=False)
    return export_policy(restore_policy(config, checkpoint), folder, remembered)


def export_policy(policy: Policy, folder: Path, remembered: dict[str, Any] | None = None) -> float:
    """Write the folder if the graph agrees with the policy. Return their difference, as a share of the range."""
    check_exportable(policy.config)
    assert isinstance(policy, ChunkingPolicy)
    description = dataclasses.replace(describe(policy.eval()), remembered=remembered or {})
    model = trace(policy, description, random_inputs(policy, description, _TRACED_BATCH_SIZE, _TRACED_IMAGE_SCALE))
    n_bytes = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    with files.atomic_folder(folder, seal=DESCRIPTION_FILE) as partial:
        ir.save(model, partial / GRAPH_FILE, external_data=WEIGHTS_FILE if n_bytes > MAX_INLINE_BYTES else None)
        description.write(partial)
        difference = check_agreement(policy, ExportedPolicy(partial))
    if description.fps is None:
        log.warning(f"the checkpoint does not say at what rate it acts, so fps is null in {DESCRIPTION_FILE}.")
    if policy.known_tasks and len(description.tasks) < (n_tasks := len(policy.known_tasks.sentences)):
        log.warning(
            f"{DESCRIPTION_FILE} has room for {len(description.tasks):,} of the policy's {n_tasks:,} sentences. "
            "The others need the language encoder."
        )
    return difference
