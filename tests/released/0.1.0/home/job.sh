#!/bin/sh
#SBATCH --job-name=released
#SBATCH --output=sifman-%A_%a.log
#SBATCH --array=4

# Written by sifman for nvcr.io/fixture/released:1
export SIFMAN_STORE=/mnt/home/store
export SIFMAN_TASK_ID="$SLURM_ARRAY_TASK_ID"

# A signal for this script alone (--signal=B:..., scancel --batch) goes on to the program.
for signal in TERM INT HUP USR1 USR2; do
    trap "scancel --quiet --signal=$signal $SLURM_JOB_ID" "$signal"
done

[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
srun --export=ALL \
    /mnt/sifman/bin/python -I -m sifman run --bind=/mnt/tools:/bin nvcr.io/fixture/released@sha256:1320fb78929f2ee4cdc39e3bc6e8cf6a6a151eeba5f8d2a3f1ded862c858bf60 -- sh -c 'echo $SIFMAN_TASK_ID; cat /which' &
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
exit "$status"
