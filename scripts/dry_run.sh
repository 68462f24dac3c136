#!/usr/bin/env bash
# Runs a command on a CUDA driver and libraries that execute nothing, so a full-size model takes seconds and no GPU.
#
#   scripts/dry_run.sh cargo run --features cuda --example char_lm -- README.md --device cuda --steps 3
#
# The device is an H100 with 80 GB. Launches, bytes and peak memory are those of a real run, and every download gives
# zeros. It is the stand-in of stand_in.sh, and needs only g++, which it installs on Debian.
set -euo pipefail
if ! command -v g++ >/dev/null; then
    command -v apt-get >/dev/null || { echo "a dry run needs g++; install it" >&2; exit 1; }
    sudo=$([[ $EUID == 0 ]] || echo sudo)
    $sudo apt-get update -qq >&2
    DEBIAN_FRONTEND=noninteractive $sudo apt-get install -y -qq g++ >&2
fi
STAND_IN_DRY=1 exec "$(dirname "$0")/stand_in.sh" "$@"
