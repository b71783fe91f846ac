#!/bin/bash
# Usage: plug.sh ARCHIVE
# Inside a sandbox, replaces the synthetic hardware by that in ARCHIVE.
#
# The new files are unpacked into folders named .spare, and then change places with the old ones. So a GPU that both
# have never leaves the PCI bus, just as in a real repartition. If it did, a daemon would put it on record as damaged.
# The old files stay until the next call, because a reader may still be among them.
set -euo pipefail
shopt -s nullglob

rm -rf /{sys,proc/driver,dev,run}/.spare
tar --extract --gzip --overwrite --touch --directory / --file "$1" \
	--transform 's,^\(sys\|proc/driver\|run\)/,&.spare/,S' --transform 's,^dev/\(dri\|kfd\|nvidia\),dev/.spare/\1,S'

library_folder=
if [[ -d /run/.spare/nvml/config ]]; then
	# This node's NVML is NVIDIA's own mock.
	mkdir /run/.spare/nvml/usr
	cp -r /opt/testbed/nvidia-mock /run/.spare/nvml/usr/lib64
	library_folder=/run/nvml/usr/lib64
elif [[ -d /run/.spare/nvml ]]; then
	cp /opt/testbed/libnvidia-ml.so.1 /run/.spare/nvml
	ln -s libnvidia-ml.so.1 /run/.spare/nvml/libnvidia-ml.so
	library_folder=/run/nvml
fi

unplugged=()
for path in /sys/{bus,class,devices,module} /proc/driver/* /dev/{dri,kfd,nvidia*} /run/nvml; do
	[[ -e ${path%/*}/.spare/${path##*/} ]] || unplugged+=("$path")
done
move-up /{dev,run,proc/driver,sys}/.spare/*
rm -rf "${unplugged[@]}"
[[ -z $library_folder ]] || ldconfig -X "$library_folder" 2>/dev/null
