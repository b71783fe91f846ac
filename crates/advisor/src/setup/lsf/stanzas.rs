//! Writes what `gpufence config lsf` prints: the stanzas and commands for the set-up, and those for the removal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gpufence::lsf::resources::{self, ANY_TYPE, LOAD, MEMORY, READINGS, TEMPERATURE, TYPE_PREFIX, UNHEALTHY};
use model::config::DEFAULT_PATH;
use model::inventory::{Inventory, UnitKind};

use super::{ESUB_NAME, ESUB_SETTING, FILES, Hook, serverdir_script};
use crate::setup::logins::{COMMAND as LOGINS_COMMAND, REMOVAL_COMMAND as LOGINS_REMOVAL_COMMAND};
use crate::text::words::quoted_path;

/// The systemd units that can start sbatchd or res. Older releases of LSF have only the first. LIM starts no job, so
/// `lsfd-lim` is not among them.
const UNITS: &str = "lsfd lsfd-res lsfd-sbd";

/// Returns the set-up for a host with this `inventory`: the stanzas for each of LSF's files, the commands to run once
/// and those for each host. If the host has partitions or MIG instances, it has our `gpu_types` setting too.
pub fn set_up(inventory: &Inventory, prefix: &Path) -> String {
    let (tables, gpu_types) = (tables(inventory), gpu_types_stanza(inventory));
    let [pre_exec, starter] = [Hook::PreExec, Hook::JobStarter].map(|hook| hook.line(prefix, None));
    let (script, drop_in) = (serverdir_script(prefix), quoted_path(&prefix.join(FILES).join("lsfd.conf")));
    format!(
        r#"{tables}
### lsf.conf
# gpufence's esub adds {ANY_TYPE} to each request for a type. If you have this line already, add to its list:
# {ESUB_SETTING}="yours {ESUB_NAME}".
{ESUB_SETTING}={ESUB_NAME}

### lsb.queues
# Add these lines to each queue. They do nothing on a host or in a container without gpufence.
# To keep a PRE_EXEC of your own, add " || exit; YOUR_COMMAND" to this one. Put your own starter before %USRCMD.
{pre_exec}
{starter}

### lsb.applications
# For IBM's LSF. A profile's JOB_STARTER replaces the queue's, so each profile that has one needs this line too.
# Put the profile's own starter before %USRCMD.
{starter}

{gpu_types}### commands to run once
# Run this as root on a host that has gpufence, in LSF's environment. Repeat it for each LSF_SERVERDIR, if you have several.
# It copies an eexec, an elim and an esub there, which do nothing on a host without gpufence. Your own eexec becomes
# eexec.site, and still runs on every host.
{script} add "$LSF_SERVERDIR"

### commands for each host
# Run these as root on each execution host that has gpufence. If LSF's systemd unit has another name, add it to the list.
for unit in {UNITS}; do
    mkdir -p /etc/systemd/system/$unit.service.d
    ln -sf {drop_in} /etc/systemd/system/$unit.service.d/gpufence.conf
done
systemctl daemon-reload && systemctl enable --now gpufence-lsf
# This closes the GPUs to logins and cron, and puts a login into its user's job.
{LOGINS_COMMAND}

### commands to apply the changes
# Run these as LSF's administrator once the files are edited, and again for each new type. LIM learns of a new resource
# only when it restarts. If your lsadmin has no limrestart, use "bctrld restart lim all".
lsadmin limrestart all
badmin mbdrestart
"#
    )
}

/// Returns what to take out of LSF's files in order to remove gpufence, and the commands that do the rest.
pub fn removal(prefix: &Path) -> String {
    let [pre_exec, starter] = [Hook::PreExec, Hook::JobStarter].map(|hook| hook.line(prefix, None));
    let script = serverdir_script(prefix);
    format!(
        r#"### before you begin
# Close the hosts with "badmin hclose", and let the jobs that hold units end. Pending jobs that reserve one of
# gpufence's resources will never start, so have their owners change or kill them.
# To end a trial on one host and keep the others, run only the commands for each host, and uninstall gpufence there.

### lsb.queues and lsb.applications
# Take these out of each queue and profile, and keep any command of your own that you have joined to them.
{pre_exec}
{starter}

### lsf.conf
# Take {ESUB_NAME} out of this list, or delete the line if the list has no other name.
{ESUB_SETTING}={ESUB_NAME}

### lsb.resources, lsf.cluster and lsf.shared
# Delete the rows of {TEMPERATURE}, {UNHEALTHY}, {LOAD}, {MEMORY} and each name that begins with {TYPE_PREFIX}.

### commands to run once
# Run this as root on a host that still has gpufence, in LSF's environment. Repeat it for each LSF_SERVERDIR.
# It deletes gpufence's eexec, elim and esub, and renames your own eexec.site to eexec again.
{script} remove "$LSF_SERVERDIR"

### commands for each host
# Run these as root on each execution host that has gpufence. The last line opens the GPUs again, first to LSF's running
# daemons and then to logins.
rm -f /etc/systemd/system/lsfd*.service.d/gpufence.conf
systemctl daemon-reload && systemctl disable --now gpufence-lsf
gpufence lsf allow && {LOGINS_REMOVAL_COMMAND}

### commands to apply the changes
# Run these as LSF's administrator. If your lsadmin has no limrestart, use "bctrld restart lim all". Afterwards open the
# hosts with "badmin hopen".
lsadmin limrestart all
badmin mbdrestart
"#
    )
}

/// Returns the line for the `[lsf]` section of our configuration that gives units of these `types` to `-gpu` jobs.
pub fn gpu_types_line<'a>(types: impl IntoIterator<Item = &'a str>) -> String {
    let types: Vec<_> = BTreeSet::from_iter(types).iter().map(|name| format!("{name:?}")).collect();
    format!("gpu_types = [{}]", types.join(", "))
}

/// Returns the stanza that gives this host's partitions and MIG instances to `-gpu` jobs, with a blank line after it.
/// It is empty if the host offers none.
fn gpu_types_stanza(inventory: &Inventory) -> String {
    let mut parts = inventory.offered();
    parts.retain(|offered| offered.unit.kind != UnitKind::Whole);
    if parts.is_empty() {
        return String::new();
    }
    let line = gpu_types_line(parts.iter().map(|part| part.unit.type_name.as_str()));
    format!(
        "### {DEFAULT_PATH}
# This setting is optional. With it, a job that uses -gpu gets one partition of these types for each GPU that it asks
# for. Without it such a job gets whole GPUs, and is refused on a host that has only partitions.
[lsf]
{line}

"
    )
}

/// Returns the stanzas for lsf.shared, lsf.cluster and lsb.resources. They have a row for each type that the host
/// offers, and one for units of any type. The first two also have the readings, such as the temperature.
fn tables(inventory: &Inventory) -> String {
    let of_type = |name| (resources::of_type(name), format!("GPU units of type {name}"));
    let mut counts: BTreeMap<_, _> = inventory.counts().into_keys().map(of_type).collect();
    counts.insert(ANY_TYPE.to_owned(), "GPU units of any type".to_owned());
    let names = || counts.keys().map(String::as_str);
    let width = names().chain([UNHEALTHY]).map(str::len).max().unwrap_or_default();
    let row = |name: &str, rest: &str| format!("{name:<width$}  {rest}\n");
    let declared = |name: &str, increasing: char, text: &str| {
        row(name, &format!("Numeric  30        {increasing}           N        ({text})"))
    };

    let mut shared = row("RESOURCENAME", "TYPE     INTERVAL  INCREASING  RELEASE  DESCRIPTION");
    shared.extend(counts.iter().map(|(name, text)| declared(name, 'N', text)));
    shared += &declared(TEMPERATURE, 'Y', "Hottest GPU in degrees Celsius");
    shared += &declared(UNHEALTHY, 'Y', "GPU units that are unhealthy");
    shared += &declared(LOAD, 'Y', "Mean load of the GPU units in percent");
    shared += &declared(MEMORY, 'Y', "GPU memory in use in MiB");
    let mut map = row("RESOURCENAME", "LOCATION");
    map.extend(names().chain(READINGS).map(|name| row(name, "[default]")));
    let mut usage = row("RESOURCE", "METHOD    RESERVE");
    usage.extend(names().map(|name| row(name, "PER_HOST  N")));
    format!(
        "### lsf.shared
# Add the rows to the sections you have, in the order of their columns.
Begin Resource
{shared}End Resource

### lsf.cluster
Begin ResourceMap
{map}End ResourceMap

### lsb.resources
# For IBM's LSF; volclava has no such file. You may choose PER_TASK instead, but then for all of these rows.
Begin ReservationUsage
{usage}End ReservationUsage
"
    )
}
