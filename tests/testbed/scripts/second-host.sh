#!/bin/bash
# Usage: second-host.sh make | make-apart | COMMAND...
# Inside a sandbox, makes the host n2, with its own hardware and /run, or runs a command there.
#
# With `make-apart`, n2 also has its own address, cgroups and /var/log, and neither host sees the other's processes.
# That holds from the next request on. A command's input is then read before it starts, and its output comes at its end.
set -euo pipefail
holder=/var/spool/n2.pid calls=/var/spool/n2.calls

# Starts this script with the action $2 in the namespaces that the other arguments name, and waits for the file $1.
start_holder() {
	setsid unshare "${@:3}" "$0" "$2" &>"/var/log/$2.out" &
	until [[ -e $1 ]]; do
		kill -0 $!
		sleep 0.02
	done
}

# Gives this mount and UTS namespace the name n2, an empty /run, and no hardware.
become_n2() {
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
}

# Mounts the /proc of this process's PID namespace, with the synthetic files of the old one.
mount_own_proc() {
	mount -t proc proc /mnt
	mount --bind /proc/driver /mnt/driver
	mount --bind /proc/devices /mnt/devices
	mount --move /mnt /proc
}

# Mounts the device cgroups of this process's cgroup namespace, and no other hierarchy.
mount_own_cgroups() {
	if [[ -d /sys/fs/cgroup/devices ]]; then
		mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
		mount --mkdir -t cgroup -o devices cgroup /sys/fs/cgroup/devices
	else
		umount /sys/fs/cgroup
		mount -t cgroup2 cgroup2 /sys/fs/cgroup
		mkdir /sys/fs/cgroup/{init.scope,system.slice}
		echo 0 >/sys/fs/cgroup/init.scope/cgroup.procs
	fi
}

# Runs the command of each folder whose name arrives in the queue. nsenter cannot serve here, since no process can
# enter a PID namespace that lies beside its own.
serve_calls() {
	mkfifo $calls/new
	exec 3<>$calls/new
	mv $calls/{new,queue}
	while read -ru 3 call; do
		(
			status=0
			bash "$call/script" <"$call/input" >"$call/output" 2>"$call/errors" || status=$?
			echo $status >"$call/status"
		) 3<&- &
	done
}

# Has `serve_calls` run a command with this environment, passes its output on, and exits with its status.
call_n2() {
	call=$(mktemp -d $calls/XXXXXX)
	printf '%s\n' "$(export -p)" 'cd /tmp' "exec ${*@Q}" >"$call/script"
	cat >"$call/input"
	mkfifo "$call/status"
	echo "$call" >$calls/queue
	read -r status <"$call/status"
	cat "$call/output"
	cat "$call/errors" >&2
	rm -r "$call"
	exit "$status"
}

case $1 in
make)
	start_holder $holder hold --mount --uts
	;;
hold)
	become_n2
	echo $$ >$holder.new
	mv $holder.new $holder
	exec sleep infinity
	;;
make-apart)
	top=/sys/fs/cgroup
	[[ ! -d $top/devices ]] || top+=/devices
	mkdir $calls $top/n2
	n2=$(
		echo 0 >$top/n2/cgroup.procs
		start_holder $calls/queue hold-n2 --mount --uts --net --cgroup --pid --fork
		echo $!
	)
	# These addresses are reserved for documentation, and the link joins only the sandbox's two networks.
	ip link add to-n2 type veth peer name to-n1 netns "$n2"
	ip address add 192.0.2.1/24 dev to-n2
	ip link set to-n2 up
	call_n2 sh -ec 'ip link set lo up; ip address add 192.0.2.2/24 dev to-n1; ip link set to-n1 up' </dev/null &
	wait $!
	printf '%s\n' '127.0.0.1 localhost' '192.0.2.1 n1' '192.0.2.2 n2' >/etc/hosts
	start_holder /var/spool/n1.ready hold-n1 --mount --pid --fork
	echo "nsenter --mount=/proc/$!/ns/mnt --pid=/proc/$!/ns/pid_for_children -W /tmp" >/var/spool/n1.enter
	;;
hold-n1)
	mount_own_proc
	touch /var/spool/n1.ready
	# As process 1, the shell must stay in order to reap the orphans.
	while true; do sleep 1000 || true; done
	;;
hold-n2)
	mount_own_proc
	become_n2
	mount_own_cgroups
	mount -t tmpfs -o mode=755 tmpfs /var/log
	serve_calls
	;;
*)
	[[ ! -d $calls ]] || call_n2 "$@"
	exec nsenter --target "$(<$holder)" --mount --uts --wd=/tmp "$@"
	;;
esac
