"""Which policies can be exported. Imports no torch, so that a refusal comes at once."""

from lerobot_like.errors import InputError, require_extra
from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.denoising.config import DenoisingConfig
from lerobot_like.policies.tdmpc.config import TDMPCConfig


def check_exportable(config: PolicyConfig) -> None:
    if not isinstance(config, ACTConfig | DenoisingConfig | TDMPCConfig):
        raise InputError(
            f"--policy.type={config.get_choice_name(type(config))} is a plug-in, whose select_action may keep any "
            "state, and an ONNX graph keeps none. Only the built-in policies can be exported to ONNX."
        )
    if isinstance(config, TDMPCConfig) and config.use_mpc:
        raise InputError(
            "TD-MPC's planner cannot be exported to ONNX. It starts from its previous plan, and picks among sampled "
            "trajectories by rank, so that another runtime's rounding can give another action. `lerobot-like serve` "
            "runs it with its planner. --policy.use_mpc=false --policy.n_action_steps=1 exports its policy head alone."
        )
    for module in "onnx", "onnxscript", "onnxruntime":
        require_extra("onnx", module, "--format=onnx")
