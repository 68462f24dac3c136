#!/usr/bin/env bash
# Runs the tests of the GPU back end. `docs/devices.md` says what each stage proves.
#
#   scripts/test_devices.sh [STAGE..]   of pocl, stand-in, oclgrind, cudnn and examples, which need no GPU; all by default
#   scripts/test_devices.sh hardware    on TEST_DEVICE (default cuda), and then under compute-sanitizer for CUDA
#
# CONFORMANCE_DTYPES=f32,bf16,i64 gives the short form, which leaves out the layers and most tests of rows. FEATURES names
# the features to build with, if not cuda,opencl,fft,linalg,dlpack. Without a GPU it needs Debian's pocl-opencl-icd, oclgrind and
# g++, and NVRTC: `pip install nvidia-cuda-nvrtc` for the Python on the path, or NVRTC=/path/to/libnvrtc.so.13. The
# stage cudnn also needs the packages of cuDNN and cuBLAS in .ci/requirements.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
work=${CARGO_TARGET_DIR:-$PWD/target}/devices
mkdir -p "$work"

declare -A binary
while read -r path; do
    name=${path##*/}
    binary[${name%-*}]=$path
done < <(cargo test --features "${FEATURES:-cuda,opencl,fft,linalg,dlpack}" --no-run --message-format json-render-diagnostics \
    --test devices --test conformance --test layers --test linalg --test picks --test rows | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')

# Runs them all, each under the command that is given, if one is.
suites() {
    # Some tests read a device's counters.
    "$@" "${binary[devices]}" -q --test-threads=1
    "$@" "${binary[layers]}" -q pytorch
    "$@" "${binary[linalg]}" -q
    "$@" "${binary[picks]}" -q --test-threads=1 picks_
    "$@" "${binary[rows]}" -q
    "$@" "${binary[conformance]}" -q --skip memory::
}

# The conformance table, the contract of rows, and the tests of devices whose names have a part that is given.
short() {
    "${binary[devices]}" -q --test-threads=1 "$@"
    "${binary[rows]}" -q api::
    "${binary[conformance]}" -q --skip memory::
}

pocl() {
    # PoCL keeps its own cache, and compiles each kernel once more if it is asked for the binary.
    export TEST_DEVICE=opencl OCL_ICD_VENDORS=/etc/OpenCL/vendors/pocl.icd TENSOR_CORE_KERNEL_CACHE=
    if [[ -v CONFORMANCE_DTYPES ]]; then
        short api:: profile::
    else
        suites
        "${binary[devices]}" -q --ignored --skip stand_in:: --skip mock_opencl:: --skip attention::
    fi
    "${binary[devices]}" -q --ignored mock_opencl::
}

stand-in() {
    source scripts/stand_in.sh
    export STAND_IN_TEXTS=$work/texts
    rm -rf "$STAND_IN_TEXTS" && mkdir "$STAND_IN_TEXTS"
    if [[ -v CONFORMANCE_DTYPES ]]; then short ::; else suites; fi
    "${binary[devices]}" -q --ignored --test-threads=1 stand_in:: two_gpus large_products attention:: \
        ${CONFORMANCE_DTYPES+--skip attention::thorough}
    python3 scripts/check_kernels.py "$STAND_IN_TEXTS"
    # Exact blocks end at their guard pages.
    export STAND_IN_REVERSED=1 TENSOR_CORE_DEVICE_CACHE=0
    if [[ -v CONFORMANCE_DTYPES ]]; then "${binary[devices]}" -q --test-threads=1 kernels::; else suites; fi
    TENSOR_CORE_DEVICE_INDEX=64 "${binary[devices]}" -q --test-threads=1 kernels::
}

# The real cuDNN checks our descriptors and plans each kind of graph for an H100. The stand-in then runs the plan.
cudnn() {
    source scripts/stand_in.sh
    local nvidia=${NVIDIA_PACKAGES:-$(python3 -c 'import nvidia; print(nvidia.__path__[0])')}
    cc -shared -Wl,-soname,libcuda.so.1 tests/cudnn/no_driver.c -o "$work/no_driver.so"
    export STAND_IN_CUDNN=$PWD/tests/cudnn/h100.json:$work/no_driver.so:$NVRTC:$nvidia/cu13/lib/libcublasLt.so.13
    STAND_IN_CUDNN+=:$nvidia/cudnn/lib/libcudnn_graph.so.9:$nvidia/cudnn/lib/libcudnn.so.9
    "${binary[devices]}" -q --ignored every_kind_goes_to_cudnn
}

# Two models train in bf16 on the stand-in, with the losses that they have on the CPU.
examples() {
    cargo build -q --features "${FEATURES:-cuda,opencl,fft,linalg,dlpack}" --example fashion --example char_lm --example devices
    source scripts/stand_in.sh
    "$work/../debug/examples/devices" cuda:0
    python3 scripts/check_device_training.py --programs "$work/../debug/examples"
}

oclgrind() {
    local log=$work/oclgrind.log
    dpkg -L oclgrind | grep 'rt-icd.so$' >"$work/oclgrind.icd"
    # It lacks some of the intrinsics that its optimiser writes.
    TEST_DEVICE=opencl OCL_ICD_VENDORS=$work/oclgrind.icd TENSOR_CORE_KERNEL_CACHE= TENSOR_CORE_DEVICE_CACHE=0 \
        OCLGRIND_BUILD_OPTIONS=-O0 OCLGRIND_DATA_RACES=1 OCLGRIND_CHECK_API=1 OCLGRIND_LOG=$log "${binary[devices]}" -q --test-threads=1 \
        kernels:: formulas::scan_short
    # Its findings leave the exit status at 0.
    [[ ! -s $log ]] || { head -n 60 "$log"; false; }
}

hardware() {
    export TEST_DEVICE=${TEST_DEVICE:-cuda}
    suites
    # Only CUDA has flash attention.
    local flash=(-q --ignored --test-threads=1 attention:: --skip stand_in::)
    "${binary[devices]}" -q --ignored --skip stand_in:: --skip mock_opencl:: --skip two_gpus --skip attention::
    if [[ -v TWO_GPUS ]]; then "${binary[devices]}" -q --ignored two_gpus; else echo "SKIPPED: the test of two GPUs; set TWO_GPUS=1"; fi
    [[ $TEST_DEVICE == cuda* ]] || return 0
    "${binary[devices]}" "${flash[@]}"
    export TENSOR_CORE_DEVICE_CACHE=0
    suites compute-sanitizer --error-exitcode 1 --tool memcheck --report-api-errors no
    for tool in memcheck racecheck; do
        compute-sanitizer --error-exitcode 1 --tool $tool --target-processes all "${binary[devices]}" "${flash[@]}" --skip offsets_past
    done
    for tool in racecheck initcheck synccheck; do
        compute-sanitizer --error-exitcode 1 --tool $tool "${binary[devices]}" -q --test-threads=1 kernels::
    done
}

(($#)) || set -- pocl stand-in oclgrind cudnn examples
for stage; do
    [[ $(type -t "$stage") == function && $stage != suites && $stage != short ]] || { echo "no such stage: $stage"; exit 2; }
    printf '\n== %s (%d s)\n' "$stage" "$SECONDS"
    ("$stage")
done
