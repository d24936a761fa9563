#!/bin/sh
# The parts of the lab that need root: two ordinary accounts in one group, a Python that they can use,
# Slurm with PMIx, and Lmod. The tests start the daemons themselves.
set -eu

if [ "$(id -u)" -ne 0 ]; then
    echo "make lab needs root. Without it, make test skips the tests that need these parts." >&2
    exit 1
fi

if command -v apt-get >/dev/null; then
    wanted=
    for package in python3-venv util-linux procps fuse3 bindfs locales git gcc g++ libc6-dev rpm skopeo tcl lmod munge slurmctld slurmd slurm-client libpmix-dev; do
        dpkg -s "$package" >/dev/null 2>&1 || wanted="$wanted $package"
    done
    if [ -n "$wanted" ]; then
        apt-get -qq update || true
        DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends $wanted
    fi
fi

getent group sifmanlab >/dev/null || groupadd sifmanlab
for account in sifman1 sifman2; do
    id "$account" >/dev/null 2>&1 || useradd --create-home --groups sifmanlab "$account"
done
