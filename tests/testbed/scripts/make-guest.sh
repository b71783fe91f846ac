#!/bin/bash
# Usage: make-guest.sh FOLDER ROOT
# Puts into FOLDER a disk image of the Debian system ROOT, and that system's cloud kernel, which
# needs no initrd to boot from NVMe.
set -euo pipefail
folder=$1 root=$2
work=$folder.partial

rm -rf "$work"
mkdir -p "$work/apt/partial"
mke2fs -q -t ext4 -O ^has_journal -d "$root" "$work/root.img" 2G >/dev/null

apt=(-qq -o "Dir=$root" -o "Dir::State::Lists=$work/apt" -o "Dir::Cache=$work/apt" -o APT::Sandbox::User=root)
apt-get "${apt[@]}" update
kernel=$(apt-cache "${apt[@]}" depends linux-image-cloud-amd64 | grep -om1 'linux-image-[0-9][^ ]*')
(cd "$work/apt" && apt-get "${apt[@]}" download "$kernel")
dpkg-deb --fsys-tarfile "$work"/apt/linux-image-*.deb | tar -xO --wildcards '*/vmlinuz-*' >"$work/kernel"
rm -r "$work/apt"
mv "$work" "$folder"
