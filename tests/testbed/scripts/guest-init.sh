#!/bin/bash
# Usage: guest-init.sh v1|v2|hybrid|systemd|systemd_on_v1
# Process 1 of a QEMU guest. Offers one sandbox after another on the second serial port.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin

mount -t proc proc /proc
mount -t sysfs sysfs /sys
ln -s /proc/self/fd /dev/fd
if [[ $1 == v2 || $1 == systemd ]]; then
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	# What systemd enables.
	echo '+cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
else
	mount -t tmpfs tmpfs /sys/fs/cgroup
	for controller in devices freezer; do
		mount --mkdir -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
	done
	mount --mkdir -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
	mount --mkdir -t cgroup2 cgroup2 /sys/fs/cgroup/unified
fi

exec 3<>/dev/ttyS1
stty raw -echo <&3
while true; do
	/opt/testbed/sandbox.sh / /opt "$1" <&3 >&3 3>&-
done
