#!/usr/bin/env bash
# sbatch examples/slurm.sbatch --preset=act-aloha-transfer-cube --batch_size=64 --output_dir=/shared/runs/cube
# Submit it with the project's environment active. Every node must see --output_dir and the dataset.
# Each task is one rank, so ask for as many tasks on a node as GPUs. Decoded frames are cached in the home folder,
# unless LEROBOT_LIKE_CACHE names another, such as one on each node's own disk.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# SLURM 22.05's srun does not inherit --cpus-per-task, and would bind each rank to one core.
# If you put torchrun here, set TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110: otherwise it leaves a rank only 30 s to save.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 lerobot-like train --resume=auto "$@" &
step=$!

# SLURM requeues a job that it pre-empts, but not one that runs out of time. So save and requeue just before.
save_and_requeue() {
    echo "the time limit is near, so the job saves and is requeued"
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait "$step" || scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap save_and_requeue USR1
wait "$step"
