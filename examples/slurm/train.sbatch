#!/usr/bin/env bash
# Trains on four nodes, with a fifth as a spare. See docs/how-to/slurm.md.
# Submit it from the top of the repository: sbatch examples/slurm/train.sbatch
#SBATCH --nodes=5 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64 --time=24:00:00
#SBATCH --no-kill --requeue --open-mode=append

# srun fails if Slurm has killed any agent, even one that was replaced. The agents create the
# .succeeded file if the training has finished all the same.
srun --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" --output=slurm-%j-%N.out \
    resilient run --nnodes 4 --nproc-per-node gpu --restart-policy examples/slurm/policy.yaml \
    examples/train.py --checkpoint-dir "checkpoints/$SLURM_JOB_ID" ||
    test -e "slurm-$SLURM_JOB_ID.0.succeeded"
