#!/bin/bash
# Usage: lsf.sh configure[-stock] PREFIX HOST... | start[-stock]
# Inside a sandbox, sets up the volclava in PREFIX for n1, or for n1 and n2, as `gpufence config lsf` says. `start`
# starts the daemons of the host on which it runs. With `-stock`, each leaves gpufence out.
set -euo pipefail
top=/var/spool/lsf

if [[ $1 == start* ]]; then
	for daemon in lim res sbatchd; do
		$top/sbin/$daemon &>/var/log/$daemon.out
	done
	[[ $1 == start-stock ]] || gpufence lsf deny
	exit
fi
prefix=$2 hosts=("${@:3}")

# Prints the lines that `gpufence config lsf` gives under the heading $1 on all hosts, without comments or repeats.
part() {
	sed -n "/^### $1\$/,/^\$/p" $top/printed | awk '!/^(#|$)/ && !seen[$1]++'
}

# Prints the table under the heading $1, with the rows of all hosts.
table() {
	part "$1" | grep -v ^End
	part "$1" | grep ^End
}

sed -i 's|^nobody:.*|nobody:x:65534:65534::/tmp/home:/bin/bash|' /etc/passwd
echo 'other:x:65533:65534::/tmp/other:/bin/bash' >>/etc/passwd
((${#hosts[@]} > 1)) || echo '127.0.0.1 n1 localhost' >/etc/hosts
install -d -o nobody /tmp/home
install -d -o other /tmp/other
mkdir -p $top/{etc,log,work/logdir}
cp -r "$prefix/sbin" $top
cp "$prefix/etc/lsf.task" $top/etc
cd $top/etc
gpufence config lsf >$top/printed
((${#hosts[@]} == 1)) || { echo && second-host.sh gpufence config lsf; } >>$top/printed
# LIM does not start without a Resource section, so a stock cluster gets a resource of the site's in place of ours.
[[ $1 != configure-stock ]] || printf '%s\n' '### lsf.shared' 'Begin Resource' \
	'RESOURCENAME TYPE INTERVAL INCREASING RELEASE DESCRIPTION' 'fast Boolean () () () (Fast)' 'End Resource' >$top/printed

printf '%s\n' LSF_{ENV,CONF}DIR=$top/etc LSB_CONFDIR=$top/etc LSF_SERVERDIR=$top/sbin "LSF_BINDIR=$prefix/bin" \
	LSB_SHAREDIR=$top/work LSF_LOGDIR=$top/log LSF_LIM_PORT=6322 LSF_RES_PORT=6323 LSB_MBD_PORT=6324 \
	LSB_SBD_PORT=6325 LSF_AUTH=eauth LSB_MAILPROG=/bin/true LSB_MOD_ALL_JOBS=Y LSB_STDOUT_DIRECT=Y \
	"$(part lsf.conf)" >lsf.conf
cat >lsf.shared <<END
Begin Cluster
ClusterName
test
End Cluster
Begin HostType
TYPENAME
linux
End HostType
Begin HostModel
MODELNAME CPUFACTOR ARCHITECTURE
any 100 (x86_64)
End HostModel
$(table "lsf\.shared")
END
cat >lsf.cluster.test <<END
Begin ClusterAdmins
Administrators = daemon
End ClusterAdmins
Begin Host
HOSTNAME model type server r1m RESOURCES
$(printf '%s any linux 1 () ()\n' "${hosts[@]}")
End Host
$(table lsf.cluster)
END
cat >lsb.queues <<END
Begin Queue
QUEUE_NAME = normal
$(part "lsb\.queues")
End Queue
Begin Queue
QUEUE_NAME = bare
End Queue
END
printf '%s\n' 'Begin Host' 'HOST_NAME MXJ' "${hosts[@]/%/ 100}" 'End Host' >lsb.hosts
printf '%s\n' 'Begin Parameters' DEFAULT_QUEUE=normal MBD_SLEEP_TIME=1 SBD_SLEEP_TIME=1 JOB_ACCEPT_INTERVAL=0 \
	'End Parameters' >lsb.params
touch lsb.users
chown -R daemon $top/{etc,log,work}

cat >/etc/sandbox-environment <<END
export LSF_ENVDIR=$top/etc LSF_SERVERDIR=$top/sbin LSF_BINDIR=$prefix/bin PATH=$prefix/bin:$PATH
END
# shellcheck disable=SC1091 # It is written above.
. /etc/sandbox-environment

# The site has an eexec of its own.
# shellcheck disable=SC2016 # It is a script.
printf '%s\n' '#!/bin/sh' 'echo "$LSB_JOBID $LS_EXEC_T" >>/tmp/home/site-eexec' >$top/sbin/eexec
chmod +x $top/sbin/eexec
install -m 666 /dev/null /tmp/home/site-eexec
part 'commands to run once' | sh -e
# The tests of an upgrade begin with release 0.2.0, which prints one list of commands and names the elim as IBM does.
sed -n '/^### commands$/,$p' $top/printed | sed /systemd/d | sed /systemctl/d | sh -e
[[ ! -L $top/sbin/elim.gpufence ]] || mv $top/sbin/elim.gpufence $top/sbin/elim
