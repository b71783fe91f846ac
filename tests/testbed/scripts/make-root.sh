#!/bin/bash
# Usage: make-root.sh FOLDER SUITE PACKAGE,...
# Installs a small Debian system into FOLDER.
set -euo pipefail
folder=$1

rm -rf "$folder.partial"
mmdebstrap --quiet --variant=apt --include="$3" "$2" "$folder.partial"
mv "$folder.partial" "$folder"
