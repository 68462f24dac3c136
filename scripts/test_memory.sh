#!/usr/bin/env bash
# Runs the tests under AddressSanitizer, which unlike valgrind runs the AVX-512 loops too.
#
# Needs a nightly toolchain. Arguments replace the choice of tests, as in `--test dtypes`.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(rustc -vV | sed -n 's/^host: //p')
export RUSTFLAGS=-Zsanitizer=address
# Some tests ask for more memory than there is, and expect an error.
export ASAN_OPTIONS=allocator_may_return_null=1
(($#)) || set -- --tests
cargo +nightly test --target "$target" --target-dir target/sanitized --no-fail-fast "$@" \
    -- --skip subprocess --skip mistakes_do_not_compile
