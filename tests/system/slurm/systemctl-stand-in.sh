#!/bin/bash
# A stand-in for systemctl, for the commands in docs/slurm.md. Slurm can run under a real systemd only in a slow guest.
# It fails on any other command.
set -euo pipefail

# Restarts the daemon $1 with an empty log, and returns when the log has $2, as systemd waits for its notice.
restart() {
	daemon.sh stop "$1"
	: >"/var/log/$1.log"
	daemon.sh start "$1" -D
	until grep -q "$2" "/var/log/$1.log"; do
		daemon.sh check "$1"
		sleep 0.1
	done
}

case $* in
daemon-reload) ;;
'enable --now gpufence-logins')
	# The real systemctl can enable a unit without a running systemd.
	/usr/bin/systemctl --root=/ enable gpufence-logins
	gpufence logins
	;;
'restart slurmd') restart slurmd 'slurmd started on' ;;
'restart slurmctld') restart slurmctld 'Running as primary' ;;
*)
	echo "the stand-in does not know: systemctl $*" >&2
	exit 1
	;;
esac
