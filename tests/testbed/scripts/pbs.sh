#!/bin/bash
# Usage: pbs.sh server PBS_EXEC | second-mom | start-mom [OPTION] | stop-mom SIGNAL
# Inside a sandbox, sets up and runs the PBS that is installed on this machine.
set -euo pipefail

make_home() {
	"$PBS_EXEC/libexec/pbs_postinstall" &>/var/log/pbs-postinstall.out
	echo 'PATH=/opt/gpufence/bin:/opt/testbed:/usr/bin:/bin' >"$PBS_HOME/pbs_environment"
	# shellcheck disable=SC2016 # These are MoM's keywords.
	printf '%s\n' '$clienthost n1' '$usecp *:/ /' '$min_check_poll 1' '$max_check_poll 2' >"$PBS_HOME/mom_priv/config"
}

load_settings() {
	set -a
	# shellcheck disable=SC1091 # It is written below.
	. /etc/pbs.conf
	set +a
}

case $1 in
server)
	# PBS ignores addresses in 127/8.
	ip address add 10.0.0.1/32 dev lo
	ip address add 10.0.0.2/32 dev lo
	# Each of PBS's commands takes a privileged port, and the tests' polling would use them all up.
	echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets
	printf '%s\n' '127.0.0.1 localhost' '10.0.0.1 n1' '10.0.0.2 n2' >/etc/hosts
	printf '%s\n' n1 n2 >/etc/hosts.equiv
	sed -i 's|^nobody:.*|nobody:x:65534:65534::/tmp/home:/bin/bash|' /etc/passwd
	install -d -o nobody /tmp/home
	install -d -o postgres /run/postgresql
	rm -rf /etc/profile /etc/pbs.conf
	echo "PATH=$2/bin:/opt/gpufence/bin:/opt/testbed:/usr/bin:/bin" >/etc/profile
	printf '%s\n' PBS_SERVER=n1 "PBS_EXEC=$2" PBS_HOME=/var/spool/pbs PBS_START_{SERVER,SCHED,COMM,MOM}=1 >/etc/pbs.conf
	load_settings
	make_home
	"$PBS_EXEC/libexec/pbs_habitat" >/var/log/pbs-habitat.out
	for daemon in comm sched server; do
		"$PBS_EXEC/sbin/pbs_$daemon" &>"/var/log/pbs_$daemon.out"
	done
	;;
second-mom)
	sed 's|^PBS_HOME=.*|PBS_HOME=/var/spool/pbs-n2|; /SERVER=1\|SCHED\|COMM/s/=1/=0/' /etc/pbs.conf >/run/pbs.conf
	printf '%s\n' PBS_MOM_SERVICE_PORT=15012 PBS_MANAGER_SERVICE_PORT=15013 >>/run/pbs.conf
	mount --bind /run/pbs.conf /etc/pbs.conf
	load_settings
	mkdir "$PBS_HOME"
	cp -a /var/spool/pbs/{pbs_environment,pbs_version} "$PBS_HOME"
	mkdir -p "$PBS_HOME"/{aux,checkpoint,mom_logs,mom_priv/{jobs,hooks/tmp}}
	mkdir -m 1777 "$PBS_HOME"/{spool,undelivered}
	cp /var/spool/pbs/mom_priv/config "$PBS_HOME/mom_priv"
	;;
start-mom)
	load_settings
	shift
	# Each host's MoM has a cgroup of its own, as under systemd.
	top=/sys/fs/cgroup
	[[ ! -d $top/devices ]] || top+=/devices
	mkdir -p "$top/$HOSTNAME.service"
	echo 0 >"$top/$HOSTNAME.service/cgroup.procs"
	exec "$PBS_EXEC/sbin/pbs_mom" "$@" &>>/var/log/pbs_mom.out
	;;
stop-mom)
	load_settings
	pid=$(<"$PBS_HOME/mom_priv/mom.lock")
	kill "-$2" "$pid"
	while kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
	;;
esac
