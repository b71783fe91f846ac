#!/bin/bash
# Usage: lsf-many-hosts.sh PREFIX
# Inside a sandbox, starts the volclava in PREFIX on n1 and on each host that /tmp/cluster/hosts lists, without gpufence.
#
# A line of that file is a host's name, type, job slots and Boolean resources. The lsb.* files in /tmp/cluster are added
# to the configuration. Each host's elim is a stand-in that reports the record in /tmp/cluster/elim/HOST.
set -euo pipefail
prefix=$1 top=/var/spool/lsf plan=/tmp/cluster
counts=(gres_a gres_b gres_gpu)

sed -i 's|^nobody:.*|nobody:x:65534:65534::/tmp/home:/bin/bash|' /etc/passwd
install -d -o nobody /tmp/home
mkdir -p $top/{etc,log,work/logdir}
cp -r "$prefix/sbin" $top
cp "$prefix/etc/lsf.task" $plan/lsb.* $top/etc
cd $top/etc

echo "n1 linux 8" | cat - $plan/hosts >hosts.all
echo '3 gres_a 0 gres_b 0 gres_gpu 0' >$plan/elim/n1
# These addresses are reserved for documentation, and the bridge joins only the sandbox's own networks.
awk 'BEGIN { print "127.0.0.1 localhost" } { print "192.0.2." NR, $1 }' hosts.all >/etc/hosts

printf '%s\n' LSF_{ENV,CONF}DIR=$top/etc LSB_CONFDIR=$top/etc LSF_SERVERDIR=$top/sbin "LSF_BINDIR=$prefix/bin" \
	LSB_SHAREDIR=$top/work LSF_LOGDIR=$top/log LSF_{LIM_PORT=6322,RES_PORT=6323,AUTH=eauth} \
	LSB_{MBD_PORT=6324,SBD_PORT=6325,MAILPROG=/bin/true} >lsf.conf

# Prints a section named $1, whose lines are the other arguments.
section() {
	printf '%s\n' "Begin $1" "${@:2}" "End $1"
}

{
	section Cluster ClusterName many
	section HostType TYPENAME linux other
	section HostModel 'MODELNAME CPUFACTOR ARCHITECTURE' 'plain 100 (x86_64)'
	section Resource 'RESOURCENAME TYPE INTERVAL INCREASING RELEASE DESCRIPTION' 'fast Boolean () () () (Fast)' \
		"${counts[@]/%/ Numeric 5 N N (Units)}"
} >lsf.shared
{
	section ClusterAdmins 'Administrators = daemon'
	section Parameters EXINTERVAL=5
	section Host 'HOSTNAME model type server r1m RESOURCES' "$(awk '{ print $1, "plain", $2, 1, "()", "(" $4 ")" }' hosts.all)"
	section ResourceMap 'RESOURCENAME LOCATION' "${counts[@]/%/ [default]}"
} >lsf.cluster.many
section Host 'HOST_NAME MXJ' "$(awk '{ print $1, $3 }' hosts.all)" | cat - $plan/lsb.hosts >lsb.hosts
touch lsb.users
chown -R daemon $top/{etc,log,work}

# shellcheck disable=SC2016 # It is a script.
printf '%s\n' '#!/bin/sh' 'while cat /tmp/cluster/elim/$(uname -n); do sleep 5; done' >$top/sbin/elim
chmod +x $top/sbin/elim

export LSF_ENVDIR=$top/etc LSF_SERVERDIR=$top/sbin PATH=$prefix/bin:$PATH
declare -p LSF_ENVDIR LSF_SERVERDIR PATH >/etc/sandbox-environment

ip link add hosts type bridge
ip address add 192.0.2.1/24 dev hosts
ip link set hosts up
start="for daemon in lim res sbatchd; do $top/sbin/\$daemon; done"
bash -ec "$start" &>/var/log/n1.out
tail -n +3 /etc/hosts | while read -r address host; do
	ip netns add "$host"
	ip link add "$host" master hosts up type veth peer name eth0 netns "$host"
	nsenter --net="/run/netns/$host" unshare --uts bash -ec "echo $host >/proc/sys/kernel/hostname
		ip link set lo up; ip address add $address/24 dev eth0; ip link set eth0 up; $start" </dev/null &>"/var/log/$host.out"
done
