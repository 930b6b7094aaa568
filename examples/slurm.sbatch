#!/usr/bin/env bash
# sbatch examples/slurm.sbatch --preset=act-aloha-transfer-cube --batch_size=64 --output_dir=/shared/runs/cube
# Submit it with the project's environment active. Every node must see --output_dir and the dataset.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit=1 torchrun \
    --nnodes="$SLURM_NNODES" --nproc_per_node=gpu \
    --rdzv_backend=c10d --rdzv_endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" --rdzv_id="$SLURM_JOB_ID" \
    -m lerobot_like.scripts.train --resume=auto "$@" &
step=$!

# SLURM requeues a job that it pre-empts, but not one that runs out of time. So, shortly before, save and ask for it.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$step" || true; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$step"
