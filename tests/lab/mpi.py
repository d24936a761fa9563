"""An image with a real MPI program, `ranks`, in which each rank prints its number and the sum of all."""

from tests.lab import software
from tests.lab.images import Image

RANKS = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    int rank, size, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d, sum %d\n", rank, size, sum);
    return MPI_Finalize();
}
"""


def push_mpi_image(registry):
    """Return the image's name. Its ranks talk over TCP on loopback, because each has a user namespace of its own."""
    env = ["LD_LIBRARY_PATH=/lib", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo"]
    image = Image([software.busybox(), software.mpi_program(RANKS)], {"Env": [*env, "MPIR_CVAR_NOLOCAL=1"]})
    return registry.push("test/mpi:1", image)
