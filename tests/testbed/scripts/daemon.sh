#!/bin/bash
# Usage: daemon.sh start|stop|check PROGRAM [ARGUMENT...]
# Inside a sandbox, stands in for the service manager.
set -euo pipefail
action=$1 name=$2
shift 2
pid_file=/run/started-$name

case $action in
start)
	if [[ -d /sys/fs/cgroup/system.slice && ! -d /run/systemd/system ]]; then
		mkdir -p "/sys/fs/cgroup/system.slice/$name.service"
		echo 0 >"/sys/fs/cgroup/system.slice/$name.service/cgroup.procs"
	fi
	# Otherwise hwloc would ask the real processor, and not the synthetic /sys.
	HWLOC_COMPONENTS=-x86 setsid "$name" "$@" >>"/var/log/$name.out" 2>&1 &
	echo $! >"$pid_file"
	;;
stop)
	pid=$(<"$pid_file")
	kill "$pid"
	while kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
	;;
check)
	kill -0 "$(<"$pid_file")"
	;;
esac
