#!/usr/bin/env bash
# Runs a command on the stand-in for the CUDA driver and NVIDIA's libraries (tests/cuda), which computes on the host.
#
#   scripts/stand_in.sh cargo test --features cuda --test devices -- --test-threads=1 kernels::
#
# It needs g++ and NVRTC: `pip install nvidia-cuda-nvrtc` for the Python on the path, or NVRTC=/path/to/libnvrtc.so.13.
# Other scripts `source` it, for its environment alone.
#
#   STAND_IN_ARCHITECTURE=80   the compute capability that it claims, if not 90
#   STAND_IN_REVERSED=1        runs the groups and their threads from last to first
#   STAND_IN_FAULTY_WGMMA=1    gets `wgmma` wrong, as a faulty compiler would
#   STAND_IN_TEXTS=FOLDER      keeps the text of each kernel that is loaded; see check_kernels.py
#   STAND_IN_EMPTY=1           has no device
#   STAND_IN_DRIVER=12040      the version of CUDA that the driver runs, if not 13000
#   STAND_IN_BUSY=2            a mask of the devices whose opening ends the process
#   STAND_IN_NO_WAITS=1        ends the process if the host waits for queued work
#   STAND_IN_SAYS_WAITS=1      prints a line each time that it waits for a kernel
#   STAND_IN_NO_IMAGES=1       loads no kernel
#   STAND_IN_BAD_KERNEL=exp    NVRTC fails for the kernel of this name
#   STAND_IN_SIDE_BY_SIDE=3    the first compilations end only once this many have started
#   STAND_IN_HASTY_KERNELS=1   takes no kernel to wait for the one before it, and so refuses each launch that overlaps
#   STAND_IN_NO_PINNING=1      gives no pinned memory
#   STAND_IN_NO_EPILOGUES=1    has no product with a bias or its gradient
#   STAND_IN_NO_ENGINE=PASSES  cuDNN has no engine for these, out of forward,input,weight
#   STAND_IN_NO_LAUNCH=PASSES  it plans them, but refuses to run them
#   STAND_IN_CUDNN=FILES       the real cuDNN makes the plans; see the stage `cudnn` of test_devices.sh
#   STAND_IN_FAULTY_SYEVD=1    gets an eigenvector wrong, and reports no error
#   STAND_IN_NCCL=FOLDER       where NCCL's ranks leave their messages
#   STAND_IN_NO_JOIN=1         that rank fails to join NCCL, and the others wait for it
#   STAND_IN_DRY=1             executes nothing, and needs no NVRTC; see dry_run.sh
set -euo pipefail

use_stand_in() {
    local sources cache=${XDG_CACHE_HOME:-$HOME/.cache}/tensor-core/stand-in
    sources=$(cd "$(dirname "${BASH_SOURCE[0]}")/../tests/cuda" && pwd)
    local libraries=(libcuda.so.1 libnvrtc.so{,.13} libcublasLt.so.13 libcudnn{,_graph}.so.9 libcu{fft,solver}.so.12 libnccl.so.2)
    local compile=(g++ -std=c++17 -O2 -U_FORTIFY_SOURCE -Wall -Werror -fPIC)
    digest() { cat "$@" | sha256sum | cut -c-16; }

    # What is built is named by a digest of its inputs and then moved into place, so runs may overlap.
    export STAND_IN=$cache/$(digest "$sources"/* "${BASH_SOURCE[0]}")
    if [[ ! -d $STAND_IN ]]; then
        local file object objects=() fresh
        mkdir -p "$cache/objects"
        fresh=$(mktemp -d -p "$cache")
        for file in "$sources"/*.cpp; do
            object=$cache/objects/$("${compile[@]}" -E -P "$file" | digest - <(echo "${compile[@]}")).o
            [[ -e $object ]] || { "${compile[@]}" -c "$file" -o "$fresh/object" && mv "$fresh/object" "$object"; } || exit 1
            objects+=("$object")
        done
        g++ -shared "${objects[@]}" -Wl,-soname,libcuda.so -o "$fresh/libcuda.so"
        for file in "${libraries[@]}"; do ln -s libcuda.so "$fresh/$file"; done
        cp "$sources"/*.h "$fresh"
        mv -T "$fresh" "$STAND_IN" 2>/dev/null || rm -r "$fresh"
    fi
    export TEST_DEVICE=cuda TENSOR_CORE_PYTHON= LD_LIBRARY_PATH=$STAND_IN${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    if [[ -v STAND_IN_DRY ]]; then
        # A cached kernel counts as one that NVRTC has compiled.
        export TENSOR_CORE_KERNEL_CACHE=
        return
    fi
    NVRTC=${NVRTC:-$(python3 -c 'import nvidia; print(nvidia.__path__[0])')/cu13/lib/libnvrtc.so.13}
    # Kernels that were compiled for the host depend only on `device.h` and what it includes.
    STAND_IN_KERNELS=$cache/kernels-$(g++ -E -P -dD -xc++ "$sources/device.h" | digest)
    mkdir -p "$STAND_IN_KERNELS"
    export NVRTC STAND_IN_KERNELS LD_LIBRARY_PATH=$LD_LIBRARY_PATH:${NVRTC%/*} TENSOR_CORE_KERNEL_CACHE=$cache/compiled
}

use_stand_in
if [[ ${BASH_SOURCE[0]} == "$0" ]]; then exec "${@:?give a command to run}"; fi
