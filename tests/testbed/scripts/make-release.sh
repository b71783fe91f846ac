#!/bin/bash
# Usage: make-release.sh FOLDER REPOSITORY COMMIT
# Builds an earlier commit of gpufence without optimisation, and installs it into FOLDER/opt/gpufence.
set -euo pipefail
folder=$1 source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT

git -C "$2" archive "$3" | tar -xC "$source"
cd "$source"
CARGO_TARGET_DIR=target CARGO_PROFILE_DEV_DEBUG=false cargo build --quiet --locked
rm -rf "$folder.partial"
env -u MAKEFLAGS make --silent install BUILT=target/debug PREFIX=/opt/gpufence "DESTDIR=$folder.partial"
mv "$folder.partial" "$folder"
