#!/usr/bin/env bash
# sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 train.sbatch dataset=scene15
#SBATCH --job-name=salnet
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its ID, so it resumes its unfinished run. metrics.json is written last.
output="runs/slurm-$SLURM_JOB_ID"
if [ -e "$output/metrics.json" ]; then
    exit 0
fi
# Each rank decodes images on its own processors. Some releases of srun do not inherit their number.
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"
srun --kill-on-bad-exit salnet train "output=$output" \
    "trainer.num_nodes=$SLURM_JOB_NUM_NODES" "trainer.devices=${SLURM_NTASKS_PER_NODE:-1}" "$@"
