#!/bin/bash
# Usage: sandbox.sh ROOT PAYLOAD v1|v2|hybrid|systemd|systemd_on_v1
# Runs inside.sh in namespaces and cgroups of its own, and removes the cgroups when that ends.
set -euo pipefail
cgroups=()
: "${V1_CONTROLLERS:=devices freezer}"

make_cgroup() {
	local mount_point
	mount_point=$(findmnt --noheadings --first-only --output TARGET "$@")
	cgroups+=("$(mktemp -d "$mount_point/gpufence-test-XXXXXX")")
	chmod 755 "${cgroups[-1]}"
}

remove_cgroups() {
	for cgroup in "${cgroups[@]}"; do
		# A cgroup can stay busy for a moment after its last process has ended.
		for _ in {1..100}; do
			find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null && break
			sleep 0.05
		done
	done
}

trap remove_cgroups EXIT
# On an interrupt our caller ends, which closes standard input and so ends the sandbox in order.
trap : INT TERM HUP

if [[ $3 == *v1 || $3 == hybrid ]]; then
	for controller in $V1_CONTROLLERS; do
		make_cgroup --types cgroup --options "$controller"
		# A cpuset takes no process until it has these.
		for file in "${cgroups[-1]}"/cpuset.{cpus,mems}; do
			[[ ! -e $file ]] || cat "${cgroups[-1]}/../${file##*/}" >"$file"
		done
	done
fi
if [[ $3 != *v1 ]]; then
	make_cgroup --types cgroup2
fi

(
	for cgroup in "${cgroups[@]}"; do
		echo 0 >"$cgroup/cgroup.procs"
	done
	exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin "V1_CONTROLLERS=$V1_CONTROLLERS" \
		unshare --mount --pid --net --uts --ipc --cgroup --fork --kill-child "$2/testbed/inside.sh" "$@"
)
