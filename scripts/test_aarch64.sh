#!/usr/bin/env bash
# Runs the tests for 64-bit Arm under qemu, which proves the NEON paths and the cast rules there.
#
# Needs Debian's qemu-user and gcc-aarch64-linux-gnu, and Rust's standard library for the target: by
# `rustup target add aarch64-unknown-linux-gnu`, or conda-forge's rust-std-aarch64-unknown-linux-gnu with
# RUSTC naming that environment's compiler. Arguments replace the choice of tests, as in `--test dtypes`.
set -euo pipefail
cd "$(dirname "$0")/.."
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
(($#)) || set -- --tests
# The emulator can't start the compiler or other programs, which these two kinds of test do.
cargo test --target aarch64-unknown-linux-gnu --no-fail-fast "$@" -- --skip subprocess --skip mistakes_do_not_compile
# The emulated processor has every extension.
cargo test --target aarch64-unknown-linux-gnu --lib _with_bfmmla -- --ignored
