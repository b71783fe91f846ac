#!/bin/bash
# Usage: make-root.sh FOLDER SUITE PACKAGE,... [PACKAGE...]
# Installs a small Debian system into FOLDER. The last packages are only unpacked, without the
# vendors' libraries that they depend on.
set -euo pipefail
folder=$1 suite=$2 installed=$3
shift 3

hooks=()
for package in "$@"; do
	hooks+=("--customize-hook=cd \"\$1\" && APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get download -qq -o APT::Sandbox::User=root $package &&
		dpkg-deb --extract ${package}_*.deb . && rm ${package}_*.deb")
done
rm -rf "$folder.partial"
mmdebstrap --quiet --variant=apt --components=main,contrib --include="$installed" "${hooks[@]}" "$suite" "$folder.partial"
mv "$folder.partial" "$folder"
