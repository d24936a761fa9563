"""Images where cluster users already work: module files, Jupyter kernels, Slurm and HTCondor."""
