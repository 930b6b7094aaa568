"""LeRobot's policy options that have no field here. Its checkpoints and its flags are both checked against these."""

from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    """An option that is accepted only with a value that turns it off."""

    neutral_values: tuple[Any, ...]
    fix: str  # What to do about any other value.


# These do not change what a policy's weights compute. Each has the reason why it is not needed here.
IGNORED = {
    "use_amp": "precision is set by --precision=tf32, bf16 or fp16",
    "optimizer_fused": "the optimizer is always fused",
    "trust_remote_code": "code is never loaded from a checkpoint",
}
UNSUPPORTED = {
    "dtype": Unsupported((None, "float32", "torch.float32"), "Weights stay in fp32; use --precision"),
    "use_peft": Unsupported((None, False), "Drop it"),
}
