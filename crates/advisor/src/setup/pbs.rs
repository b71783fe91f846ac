//! Writes the shell scripts that add gpufence to a PBS server and remove it. Each is safe to run twice.

use std::path::Path;

use gpufence::config::PbsConfig;
use gpufence::pbs::groups::RESOURCE as GROUP_RESOURCE;
use gpufence::pbs::launcher::HELD_BACK_RESOURCES;
use gpufence::pbs::usage_note::{NOTES_RESOURCE, SUMMED_RESOURCES};
use gpufence::pbs::{NO_SUCH_UNIT, SAVED_COUNT, SAVED_TYPES, UNITS_RESOURCE};

use super::logins::{COMMAND as LOGINS_COMMAND, REMOVAL_COMMAND as LOGINS_REMOVAL_COMMAND};

/// The path of our hook's script, relative to the installation prefix.
pub const HOOK_FILE: &str = "share/gpufence/pbs_hook.py";
/// The name of our hook at the PBS server.
pub const HOOK: &str = "gpufence";
/// The name of our hook that runs in the server itself.
pub const SERVER_HOOK: &str = "gpufence_server";
/// The name of that hook's script, which lies beside the other.
const SERVER_HOOK_FILE: &str = "pbs_server_hook.py";
/// The name of our optional hook for the epilogue event, which has the same script as [`HOOK`].
const EPILOGUE_HOOK: &str = "gpufence_epilogue";
/// Two resources whose mere existence tells the removal what suspension released before the set-up: all resources, or
/// a list with GPUs. They get no value, since that would break other hooks on each MoM that lacks the definition so far.
const RELEASED_ALL: &str = "gpufence_released_all";
const RELEASED_GPUS: &str = "gpufence_released_gpus";
/// What the names of the units' vnodes look like, for awk.
const UNIT_VNODE: &str = r"/\[gpu[0-9]+([pm][0-9]+)?\]$/";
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

/// Returns the script that sets gpufence up. It defines our resources, keeps a suspended job's GPUs reserved, adds the
/// resources to sched_config, has the scheduler keep a job's units close unless the site has its own rule for choosing
/// vnodes, and imports the hook from `hook_file` and the server's hook from beside it.
pub fn set_up(names: &PbsConfig, hook_file: &Path) -> String {
    let (count, types) = (&names.count_resource.0, &names.type_resource.0);
    let [hook_file, server_hook_file] = [hook_file, &hook_file.with_file_name(SERVER_HOOK_FILE)]
        .map(|path| path.display().to_string().replace('\'', r"'\''"));
    let (held_back, summed) = (HELD_BACK_RESOURCES.join(" "), SUMMED_RESOURCES.join(" "));
    format!(
        r#"#!/bin/sh
# Run this as root on the PBS server's host, once gpufence is installed on every execution host.
# On each of those, also run this as root, which closes the GPUs to logins and cron: {LOGINS_COMMAND}
{PREAMBLE}
# define NAME TYPE FLAGS FLAG creates a resource with TYPE and FLAGS. If the site has defined NAME already, that
# definition is changed only if it has another type or lacks FLAG.
define() {{
	has resource "$1" || qmgr -c "create resource $1 type=$2, flag=$3" || has resource "$1"
	qmgr -c "list resource $1" | tr -d '\n' | grep -Eq "type = $2 .*flag = [a-z]*$4" && return
	# PBS changes no definition while a vnode has a value, so the values are taken off and set again.
	values=$(pbsnodes -av 2>/dev/null | awk -v key="resources_available.$1" '
		/^[^ ]/ {{ vnode = $1 }}
		$1 == key {{ sub(/^[^=]*= /, ""); print "set node " vnode " " key " = \"" $0 "\"" }}')
	qmgr -c "unset node @default resources_available.$1" || true
	qmgr -c "set resource $1 type=$2, flag=$3"
	echo "$values" | qmgr
	echo "The definition of $1 has changed. Restart each MoM (pbs_mom -p keeps its jobs), since it cannot set the resource until then." >&2
}}
define {count} long nh n
define {types} string_array h h
define {GROUP_RESOURCE} string_array h h
has resource {UNITS_RESOURCE} || qmgr -c 'create resource {UNITS_RESOURCE} type=string, flag=r'
# These resources report how a job has used its GPUs, on the hosts that run `gpufence monitor`.
for resource in {summed}; do
	has resource $resource || qmgr -c "create resource $resource type=long, flag=r"
done
has resource {NOTES_RESOURCE} || qmgr -c 'create resource {NOTES_RESOURCE} type=string, flag=r'
# These resources store a job's file and pvmem limits while the hook runs, if they are too small for the hook.
for resource in {held_back}; do define $resource size m m; done
# These resources store what the site had set, so that the removal can put it back.
define {SAVED_COUNT} long h h
define {SAVED_TYPES} string_array h h
note() {{ has resource "$1" || qmgr -c "create resource $1 type=boolean"; }}

# A suspended job keeps its GPUs open, so PBS must not give them to another job.
released=$(qmgr -c 'print server' | sed -n 's/^set server restrict_res_to_release_on_suspend +*= //p')
if [ -z "$released" ]; then
	qmgr -c 'set server restrict_res_to_release_on_suspend = "ncpus,mem,vmem"'
	note {RELEASED_ALL}
elif echo "$released" | grep -qw {count}; then
	# The list must not become empty, since PBS would then release every resource.
	[ "$released" != {count} ] || qmgr -c 'set server restrict_res_to_release_on_suspend += ncpus'
	qmgr -c 'set server restrict_res_to_release_on_suspend -= {count}'
	note {RELEASED_GPUS}
fi

# The scheduler ignores a resource that is not on the "resources:" line of sched_config.
for resource in {count} {types}; do
	sed -i -E "/^[[:space:]]*resources:/{{/[\", ]$resource[\", ]/!s/\"/\"$resource, /}}" "$PBS_HOME/sched_priv/sched_config"
done
if [ -s "$PBS_HOME/sched_priv/sched.lock" ]; then
	kill -HUP "$(cat "$PBS_HOME/sched_priv/sched.lock")" || echo 'The scheduler is not running. It will read the changed sched_config when it starts.' >&2
fi

# Groups keep a job on one GPU or one socket. They are not turned on if the site has its own groups or its own
# order of vnodes, because they would override those.
if qmgr -c 'print server' | grep -Eq 'node_group_key \+?= "?{GROUP_RESOURCE}'; then
	:
elif qmgr -c 'print server' | grep -q node_group_key || pbsnodes -av 2>/dev/null | grep -qi '^ *Priority =' ||
	grep '^[[:space:]]*node_sort_key' "$PBS_HOME/sched_priv/sched_config" | grep -qv sort_priority; then
	echo 'This site has its own rule for choosing vnodes, which is left as it is. To keep the units of a job close, add' >&2
	echo '{GROUP_RESOURCE} to the node_group_key of the queues for GPUs, and set node_group_enable to true.' >&2
else
	qmgr -c 'set server node_group_key = {GROUP_RESOURCE}, node_group_enable = true'
fi

has hook {SERVER_HOOK} || qmgr -c 'create hook {SERVER_HOOK} event=runjob'
sed 's/^COUNT_RESOURCE = .*/COUNT_RESOURCE = "{count}"/; s/^TYPE_RESOURCE = .*/TYPE_RESOURCE = "{types}"/' '{server_hook_file}' |
	qmgr -c 'import hook {SERVER_HOOK} application/x-python default -'
qmgr -c 'set hook {SERVER_HOOK} event=runjob, enabled=true'

# order=200 makes this hook run after pbs_cgroups.
has hook {HOOK} || qmgr -c 'create hook {HOOK} enabled=false, event=exechost_periodic, freq=60'
qmgr -c 'set hook {HOOK} event="{EVENTS}", order=200, alarm=150'
qmgr -c 'import hook {HOOK} application/x-python default {hook_file}'
qmgr -c 'set hook {HOOK} enabled=true'
! has hook {EPILOGUE_HOOK} || qmgr -c 'import hook {EPILOGUE_HOOK} application/x-python default {hook_file}'
"#
    )
}

/// Returns the script that adds the hook which reports a job's last figures of use. That hook gets a copy of the
/// script which [`set_up`] has imported.
pub fn epilogue() -> String {
    format!(
        r#"#!/bin/sh
# Run this as root on the PBS server's host, after the script of `gpufence config pbs`.
# It adds a hook that reports a job's last figures of GPU use when the job ends.
# PBS runs no mom_priv/epilogue script while any hook has the epilogue event, as this one and pbs_cgroups do.
# To undo it: qmgr -c 'delete hook {EPILOGUE_HOOK}'
{PREAMBLE}
script=$(mktemp)
trap 'rm -f "$script"' EXIT
qmgr -c "export hook {HOOK} application/x-python default $script"
has hook {EPILOGUE_HOOK} || qmgr -c 'create hook {EPILOGUE_HOOK} event=execjob_epilogue, alarm=60'
qmgr -c "import hook {EPILOGUE_HOOK} application/x-python default $script"
"#
    )
}

/// Returns the script that deletes the vnodes of units that no longer exist, unless a job or reservation still has them.
pub fn pruning() -> String {
    format!(
        r#"#!/bin/sh
# Run this as root on the PBS server's host, after a repartition. It deletes the vnodes of units that no longer exist.
{PREAMBLE}
pbsnodes -av | awk -v RS= '$1 ~ {UNIT_VNODE} && /comment = gpufence: {NO_SUCH_UNIT}/ && !/\n *(jobs|resv) = |available.ncpus = [1-9]/ {{ print $1 }}' |
	while read -r vnode; do qmgr -c "delete node $vnode"; done
"#
    )
}

/// Returns the script that removes our hooks and the vnodes that they made, and gives the site's own vnodes and the
/// server their earlier settings back. The definitions of the count, the type and the units' resource stay.
pub fn removal(names: &PbsConfig) -> String {
    let (count, types) = (&names.count_resource.0, &names.type_resource.0);
    let (held_back, summed) = (HELD_BACK_RESOURCES.join(" "), SUMMED_RESOURCES.join(" "));
    format!(
        r#"#!/bin/sh
# Run this as root on the PBS server's host, when no GPU job is running. Then restart each MoM
# (pbs_mom -p keeps its jobs), since until then its jobs can open no GPU.
# On each execution host, also run this as root, which opens the GPUs to logins again: {LOGINS_REMOVAL_COMMAND}
{PREAMBLE}
! has hook {SERVER_HOOK} || qmgr -c 'delete hook {SERVER_HOOK}'
! has hook {EPILOGUE_HOOK} || qmgr -c 'delete hook {EPILOGUE_HOOK}'
if has hook {HOOK}; then
	qmgr -c 'set hook {HOOK} enabled=false'
	# Give the MoMs time to learn that the hook is disabled, and to finish a run of it. If that change reached a MoM
	# after the deletion, it would bring the hook back there.
	sleep 5
	qmgr -c 'delete hook {HOOK}'
fi

if [ "$(qmgr -c 'print server' | grep '^set server node_group_key')" = 'set server node_group_key = {GROUP_RESOURCE}' ]; then
	qmgr -c 'unset server node_group_key'
	qmgr -c 'print server' | grep -q node_group_key || qmgr -c 'unset server node_group_enable'
fi
if has resource {RELEASED_ALL}; then
	qmgr -c 'unset server restrict_res_to_release_on_suspend'
	qmgr -c 'delete resource {RELEASED_ALL}'
elif has resource {RELEASED_GPUS}; then
	qmgr -c 'set server restrict_res_to_release_on_suspend += {count}'
	qmgr -c 'delete resource {RELEASED_GPUS}'
fi

# pbsnodes prints a paragraph for each vnode. A vnode with CPUs belongs to the site, whatever its name, and stays.
pbsnodes -av | awk -v RS= '
	function value(resource,  key, start, rest) {{
		key = "resources_available." resource " = "
		start = index($0, key)
		rest = substr($0, start + length(key)) "\n"
		return start ? substr(rest, 1, index(rest, "\n") - 1) : ""
	}}
	function restore(resource, saved) {{
		if (saved == "" || saved == "-1") print "unset node " $1 " resources_available." resource
		else print "set node " $1 " resources_available." resource " = \"" saved "\""
	}}
	/\n *state = [^\n]*(down|unknown)/ {{ next }}
	$1 ~ {UNIT_VNODE} && value("ncpus") + 0 == 0 {{ print "delete node " $1; next }}
	value("{SAVED_COUNT}") != "" {{
		restore("{count}", value("{SAVED_COUNT}"))
		restore("{types}", value("{SAVED_TYPES}"))
		restore("{SAVED_COUNT}", "")
	}}
	/comment = gpufence: not offered/ {{ print "unset node " $1 " comment" }}
' | while read -r directive; do qmgr -c "$directive"; done

# A MoM that is down runs its copy of the hook once more when it starts, so its host must wait until then.
if pbsnodes -av | grep -q 'resources_available.{SAVED_COUNT} ='; then
	echo 'Some hosts with GPUs are down, and are not restored yet. Run this again when they are up.' >&2
	exit 1
fi

# PBS refuses to delete a resource that a job or a queue still names. Such a resource is only taken off the vnodes.
for resource in {GROUP_RESOURCE} {SAVED_COUNT} {SAVED_TYPES} {RELEASED_ALL} {RELEASED_GPUS} {held_back} {NOTES_RESOURCE} {summed}; do
	! has resource $resource || qmgr -c "delete resource $resource" || qmgr -c "unset node @default resources_available.$resource" || true
done
"#
    )
}
