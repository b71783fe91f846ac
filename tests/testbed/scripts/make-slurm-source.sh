#!/bin/bash
# Usage: make-slurm-source.sh FOLDER ROOT
# Unpacks into FOLDER the source package of Slurm, with Debian's patches, from the archives that the
# Debian system ROOT was installed from. Nothing is built.
set -euo pipefail
folder=$1 root=$2
work=$folder.partial

rm -rf "$work"
mkdir -p "$work/apt/partial"
sed 's/^deb /deb-src /' "$root/etc/apt/sources.list" >"$work/sources.list"
apt=(-qq -o "Dir=$root" -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::State::Lists=$work/apt"
	-o "Dir::Cache=$work/apt" -o APT::Sandbox::User=root)
apt-get "${apt[@]}" update
(cd "$work" && apt-get "${apt[@]}" source --download-only slurm-wlm)
dpkg-source --extract "$work"/slurm-wlm_*.dsc "$work/source"
mv "$work/source" "$folder"
rm -r "$work"
