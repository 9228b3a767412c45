#!/usr/bin/env bash
# Installs the peers that compare.py measures. Safe to repeat. Needs micromamba, gcc and python3.
#
# They go to COLLECTIX_PEERS if that is set, and otherwise to the user's cache. The directory is printed.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
peers=${COLLECTIX_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/collectix-peers}
mkdir -p "$peers"

for mpi in openmpi mpich; do
    [ -x "$peers/$mpi/bin/mpiexec" ] ||
        micromamba create -q -y -p "$peers/$mpi" -c conda-forge "$mpi>=5" >/dev/null
    gcc -O2 "$here/mpi_bench.c" -I"$peers/$mpi/include" -L"$peers/$mpi/lib" \
        -Wl,-rpath,"$peers/$mpi/lib" -lmpi -o "$peers/bench-$mpi"
done
[ -x "$peers/intel/bin/pip" ] || python3 -m venv "$peers/intel"
[ -x "$peers/intel/bin/mpiexec.hydra" ] || "$peers/intel/bin/pip" install -q impi-rt impi-devel
gcc -O2 "$here/mpi_bench.c" -I"$peers/intel/include" -L"$peers/intel/lib" \
    -Wl,-rpath,"$peers/intel/lib" -lmpi -o "$peers/bench-intel"
gcc -O2 "$here/mpi_one_sided.c" -I"$peers/openmpi/include" -L"$peers/openmpi/lib" \
    -Wl,-rpath,"$peers/openmpi/lib" -lmpi -o "$peers/one-sided"
gcc -O3 -march=native "$here/bare.c" -o "$peers/bare"

[ -x "$peers/venv/bin/python" ] || python3 -m venv "$peers/venv"
"$peers/venv/bin/pip" install -q matplotlib numpy torch
echo "$peers"
