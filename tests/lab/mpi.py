"""Images with real MPI programs, in which each rank prints its number and the sum of all."""

import functools
import subprocess
import tempfile
from pathlib import Path

from tests.lab import software
from tests.lab.images import Image, file, layer, symlink
from tests.lab.tools import missing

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
# Its message is so long that the ranks of one node would copy it straight from each other's memory.
_WHICH_MPI = r"""
#include <mpi.h>
#include <stdio.h>
#include <string.h>
enum { LENGTH = 1 << 20 };
static int mine[LENGTH], sums[LENGTH];
int main(int count, char **words) {
    int rank, size, length;
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_library_version(version, &length);
    version[strcspn(version, ",\n")] = 0;
    mine[LENGTH - 1] = rank;
    MPI_Allreduce(mine, sums, LENGTH, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d, sum %d, %s\n", rank, size, sums[LENGTH - 1], version);
    return MPI_Finalize();
}
"""


@functools.cache
def installed_as_in_conda(prefix):
    """Layers with the MPI of a lab's prefix in /opt/mpi/lib, and /bin/which-mpi, whose RPATH leads there."""
    if not prefix.exists():
        missing(f"{prefix.name} is not installed: run make test")
    with tempfile.TemporaryDirectory() as work:
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath-link,{prefix}/lib"]
        flags += ["-Wl,--disable-new-dtags,-rpath,/opt/mpi/lib", "-o", f"{work}/program"]
        subprocess.run(["gcc", "-xc", "-", *flags], input=_WHICH_MPI.encode(), check=True)
        members = [file("bin/which-mpi", Path(work, "program").read_bytes(), 0o755)]
    linked = subprocess.check_output(["ldd", prefix / "lib/libmpi.so"], text=True).split()
    members.append(file("opt/mpi/include/mpi.h", (prefix / "include/mpi.h").read_bytes()))
    for path in [*prefix.glob("lib/libmpi.so.??"), *(Path(word) for word in linked if word.startswith(str(prefix)))]:
        real = path.resolve()
        members.append(file(f"opt/mpi/lib/{real.name}", real.read_bytes(), 0o755))
        members += [symlink(f"opt/mpi/lib/{path.name}", real.name)] if real.name != path.name else []
    return [software.busybox(), software.libc(), layer(*members)]


def push_mpi_image(registry):
    """Return the image's name. Its ranks talk over TCP on loopback, because each has a user namespace of its own."""
    env = ["LD_LIBRARY_PATH=/lib", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo"]
    image = Image([software.busybox(), software.mpi_program(RANKS)], {"Env": [*env, "MPIR_CVAR_NOLOCAL=1"]})
    return registry.push("test/mpi:1", image)
