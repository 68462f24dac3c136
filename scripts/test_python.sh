#!/usr/bin/env bash
# Builds examples/python and tests it, for the Python on the path. That needs maturin and NumPy, and the tests of the
# PyTorch ops are skipped unless it has PyTorch too. Nothing is installed into it.
#
#   scripts/test_python.sh                    a debug build, on the CPU
#   TEST_DEVICE=cuda scripts/test_python.sh   on a card too
set -euo pipefail
cd "$(dirname "$0")/../examples/python"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 -m maturin build --quiet --interpreter python3 --out "$work"
python3 -m zipfile --extract "$work"/*.whl "$work/site"
PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} python3 -m unittest discover --verbose tests
