//! Writes the shell scripts that add gpufence to a PBS server and remove it. Each is safe to run twice.

use std::path::Path;

use gpufence::config::PbsConfig;
use gpufence::pbs::UNITS_RESOURCE;

/// The path of our hook's script, relative to the installation prefix.
pub const HOOK_FILE: &str = "share/gpufence/pbs_hook.py";
/// The name of our hook at the PBS server.
pub const HOOK: &str = "gpufence";
/// The events that our hook handles. The prologue and epilogue events are left out, because PBS would run a
/// hook with those events instead of the site's own scripts.
pub const EVENTS: &str =
    "execjob_launch,execjob_attach,execjob_resize,execjob_end,exechost_startup,exechost_periodic";

/// The start of both scripts. It loads pbs.conf and defines `has`, which tests whether the server has an
/// object.
const PREAMBLE: &str = r#"set -e
. "${PBS_CONF_FILE:-/etc/pbs.conf}"
PATH=$PBS_EXEC/bin:$PATH
has() { qmgr -c "list $*" >/dev/null 2>&1; }
"#;

/// Returns the script that defines our resources, keeps a suspended job's GPUs reserved, adds the count and type
/// resources to sched_config, and imports the hook from `hook_file`. If the site has defined either of those two in a
/// way that cannot work, the script redefines it, which erases its value on every vnode.
pub fn set_up(names: &PbsConfig, hook_file: &Path) -> String {
    let (count, types) = (&names.count_resource.0, &names.type_resource.0);
    let hook_file = hook_file.display().to_string().replace('\'', r"'\''");
    format!(
        r#"#!/bin/sh
# Run this as root on the PBS server's host, once gpufence is installed on every execution host.
{PREAMBLE}
# define NAME TYPE FLAGS FLAG: a definition that the site has already stays, if it has that type and FLAG.
define() {{
	has resource "$1" || qmgr -c "create resource $1 type=$2, flag=$3"
	qmgr -c "list resource $1" | tr -d '\n' | grep -Eq "type = $2 .*flag = [a-z]*$4" && return
	# PBS changes no definition while a vnode has a value.
	qmgr -c "unset node @default resources_available.$1" || true
	qmgr -c "set resource $1 type=$2, flag=$3"
}}
define {count} long nh n
define {types} string_array h h
has resource {UNITS_RESOURCE} || qmgr -c 'create resource {UNITS_RESOURCE} type=string, flag=r'

# A suspended job keeps its GPUs open, so PBS must not give them to another.
if qmgr -c 'list server' | grep -q restrict_res_to_release_on_suspend; then
	qmgr -c 'set server restrict_res_to_release_on_suspend -= {count}'
else
	qmgr -c 'set server restrict_res_to_release_on_suspend = "ncpus,mem,vmem"'
fi

# The scheduler ignores a resource that is not on the "resources:" line of sched_config.
for resource in {count} {types}; do
	sed -i -E "/^[[:space:]]*resources:/{{/[\", ]$resource[\", ]/!s/\"/\"$resource, /}}" "$PBS_HOME/sched_priv/sched_config"
done
if [ -s "$PBS_HOME/sched_priv/sched.lock" ]; then
	kill -HUP "$(cat "$PBS_HOME/sched_priv/sched.lock")" || echo 'The scheduler is not running.' >&2
fi

# The order puts it after pbs_cgroups.
has hook {HOOK} || qmgr -c 'create hook {HOOK} enabled=false, event=exechost_periodic, freq=60'
qmgr -c 'set hook {HOOK} event="{EVENTS}", order=200, alarm=150'
qmgr -c 'import hook {HOOK} application/x-python default {hook_file}'
qmgr -c 'set hook {HOOK} enabled=true'
"#
    )
}

/// Returns the script that deletes our hook, every vnode that is named like one of ours (such as `n1[gpu0]`), and the
/// GPU types on their hosts. The resource definitions, sched_config and the server's suspension setting stay.
pub fn removal(names: &PbsConfig) -> String {
    let types = &names.type_resource.0;
    format!(
        r#"#!/bin/sh
# Run this as root on the PBS server's host, when no GPU job is running. Then restart each MoM
# (pbs_mom -p keeps its jobs), since until then what it starts opens no GPU.
{PREAMBLE}
! has hook {HOOK} || qmgr -c 'delete hook {HOOK}'
pbsnodes -av | grep -E '^[^ ]+\[gpu[0-9]+([pm][0-9]+)?\]$' | while read -r vnode; do
	qmgr -c "delete node $vnode"
	qmgr -c "unset node ${{vnode%%\[*}} resources_available.{types}"
done
"#
    )
}
