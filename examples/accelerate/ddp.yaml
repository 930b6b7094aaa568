# accelerate launch --config_file=examples/accelerate/ddp.yaml -m lerobot_like.scripts.train ...
# For several hosts, raise num_machines and num_processes (the total), and add main_process_ip and main_process_port.
# Then launch on each host, with its --machine_rank.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
