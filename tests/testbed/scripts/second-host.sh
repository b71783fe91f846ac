#!/bin/bash
# Usage: second-host.sh make | COMMAND...
# Inside a sandbox, makes the host n2, with its own hardware and /run, or runs a command there.
set -euo pipefail
holder=/var/spool/n2.pid

case $1 in
make)
	setsid unshare --mount --uts "$0" hold &>/var/log/n2.out &
	until [[ -s $holder ]]; do
		kill -0 $!
		sleep 0.02
	done
	;;
hold)
	echo n2 >/proc/sys/kernel/hostname
	mount -t tmpfs -o mode=755 tmpfs /mnt
	mount --mkdir --rbind /sys/fs/cgroup /mnt/fs/cgroup
	mount --move /mnt /sys
	mount -t tmpfs -o mode=755 tmpfs /mnt
	cp -a /dev/{null,zero,full,random,urandom,shm,fd} /mnt
	mount --move /mnt /dev
	mount -t tmpfs -o mode=755 tmpfs /proc/driver
	mkdir -p /var/lib/gpufence
	mount -t tmpfs -o mode=755 tmpfs /var/lib/gpufence
	mount -t tmpfs -o mode=755 tmpfs /run
	touch /run/devices
	mount --bind /run/devices /proc/devices
	echo $$ >$holder
	exec sleep infinity
	;;
*)
	exec nsenter --target "$(<$holder)" --mount --uts --wd=/tmp "$@"
	;;
esac
