"""Slurm and HTCondor: writing, submitting and watching batch jobs."""
