#!/usr/bin/env bash
# usage: install.sh VENV RELEASE
# An environment in which that SGLang release runs on a CPU (about 2.5 GB). Run it from the project's root.
set -euo pipefail
venv=$1 release=$2
case $release in
  0.5.14) pinned=(transformers==5.8.1 xgrammar==0.2.1 openai==2.6.1 compressed-tensors) with_bugs="0.5.12 0.5.18" ;;
  *) pinned=(transformers==5.19.0 xgrammar==0.2.9 openai==2.8.0 compressed-tensors==0.18.0 'meteorjson<4' xxhash blake3) ;;
esac
"${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/python" -m pip install --quiet --no-compile "$@"; }
install torch==2.13.0
install torch==2.13.0 "${pinned[@]}" -r "$(dirname "$0")/requirements.txt" -e .
# SGLang's own requirements are CUDA builds.
install --no-deps "sglang==$release" torchvision==0.28.0
for old in 0.1.19 0.1.21 ${with_bugs:-}; do
  install --no-deps --upgrade --target "$venv/old/$old" "sglang==$old"
done
