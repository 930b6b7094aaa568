# The same as --backend.type=fsdp --backend.activation_checkpointing=true --precision=bf16.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_activation_checkpointing: true
  fsdp_state_dict_type: FULL_STATE_DICT
