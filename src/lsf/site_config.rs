//! The stanzas that a site adds to LSF's configuration for a host's types.

use std::collections::BTreeMap;
use std::path::Path;

use super::resources::{self, TEMPERATURE, UNHEALTHY};
use crate::inventory::Inventory;

/// `files` is the folder with the elim and the hooks.
pub fn stanzas(inventory: &Inventory, command: &Path, files: &Path) -> String {
    let (command, files) = (command.display(), files.display());
    let types: BTreeMap<_, _> =
        inventory.counts().into_keys().map(|name| (resources::of_type(name), name)).collect();
    let width = types.keys().map(String::len).chain([UNHEALTHY.len()]).max().unwrap_or_default();
    let row = |name: &str, rest: &str| format!("{name:<width$}  {rest}\n");
    let declared = |name, increasing, text: &str| {
        row(name, &format!("Numeric  30        {increasing}           N        ({text})"))
    };

    let mut shared = row("RESOURCENAME", "TYPE     INTERVAL  INCREASING  RELEASE  DESCRIPTION");
    shared.extend(
        types
            .iter()
            .map(|(name, type_name)| declared(name.as_str(), 'N', &format!("GPU units of type {type_name}"))),
    );
    shared += &declared(TEMPERATURE, 'Y', "Hottest GPU in degrees Celsius");
    shared += &declared(UNHEALTHY, 'Y', "GPU units that are unhealthy");
    let names = || types.keys().map(String::as_str);
    let mut map = row("RESOURCENAME", "LOCATION");
    map.extend(names().chain([TEMPERATURE, UNHEALTHY]).map(|name| row(name, "[default]")));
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
# For IBM's LSF. volclava reserves per host anyway.
Begin ReservationUsage
{usage}End ReservationUsage

### lsb.queues
# In each queue. Join a PRE_EXEC of your own with && after ours, and put your own starter before %USRCMD.
PRE_EXEC = {command} lsf pre-exec
JOB_STARTER = . {files}/starter.sh; %USRCMD

### commands
# As root on each execution host, in LSF's environment. volclava wants the first link to be named elim.
ln -sf {files}/elim.gpufence \"$LSF_SERVERDIR/elim.gpufence\"
[ ! -e \"$LSF_SERVERDIR/eexec\" ] || [ \"$LSF_SERVERDIR/eexec\" -ef {files}/eexec ] || mv \"$LSF_SERVERDIR/eexec\" \"$LSF_SERVERDIR/eexec.site\"
ln -sf {files}/eexec \"$LSF_SERVERDIR/eexec\"
mkdir -p /etc/systemd/system/lsfd.service.d
ln -sf {files}/lsfd.conf /etc/systemd/system/lsfd.service.d/gpufence.conf
systemctl daemon-reload && systemctl enable --now gpufence-lsf
"
    )
}
