#!/bin/bash
# Usage: second-host.sh second-slurmd.sh
# Gives n2 its own logs, cgroups (v1) and munged, and no configuration files. Its key is /tmp/munge.key.
set -euo pipefail

mkdir -p /etc/gpufence /run/munge /run/spool
for folder in /etc/slurm /etc/gpufence /var/log; do
	mount -t tmpfs -o mode=755 tmpfs $folder
done
for controller in /sys/fs/cgroup/{devices,freezer}; do
	mkdir "$controller/n2"
	mount --bind "$controller/n2" "$controller"
done
install -m 400 /tmp/munge.key /run/munge/key
daemon.sh start munged --foreground --force --key-file /run/munge/key --seed-file /run/munge/seed
until [[ -S /run/munge/munge.socket.2 ]]; do
	daemon.sh check munged
	sleep 0.05
done
