//! Writes the stanzas that a site adds to LSF's configuration for the GPU types of a host.

use std::collections::BTreeMap;
use std::path::Path;

use gpufence::lsf::resources::{self, TEMPERATURE, UNHEALTHY};
use model::inventory::Inventory;

/// The folder with our elim and hooks, relative to the installation prefix.
pub const FILES: &str = "lib/gpufence/lsf";

/// A setting that every queue in lsb.queues needs.
pub struct QueueSetting {
    pub key: &'static str,
    pub value: String,
    /// The part of `value` by which we recognise it when a site has combined it with a value of its own.
    pub marker: &'static str,
}

/// Returns the `PRE_EXEC` and `JOB_STARTER` settings for a gpufence that is installed under `prefix`.
pub fn queue_settings(prefix: &Path) -> [QueueSetting; 2] {
    let prefix = prefix.display();
    [
        QueueSetting {
            key: "PRE_EXEC",
            value: format!("{prefix}/bin/gpufence lsf pre-exec"),
            marker: "gpufence lsf pre-exec",
        },
        QueueSetting {
            key: "JOB_STARTER",
            value: format!(". {prefix}/{FILES}/starter.sh; %USRCMD"),
            marker: "lsf/starter.sh",
        },
    ]
}

/// Returns the text that `gpufence config lsf` prints: the stanzas for each of LSF's files, and the commands
/// that install our parts on an execution host.
pub fn stanzas(inventory: &Inventory, prefix: &Path) -> String {
    let files = prefix.join(FILES).display().to_string();
    let queue =
        queue_settings(prefix).map(|QueueSetting { key, value, .. }| format!("{key} = {value}\n")).concat();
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
{queue}
### commands
# As root on each execution host, in LSF's environment. volclava wants the first link to be named elim.
ln -sf {files}/elim.gpufence \"$LSF_SERVERDIR/elim.gpufence\"
[ ! -e \"$LSF_SERVERDIR/eexec\" ] || readlink \"$LSF_SERVERDIR/eexec\" | grep -q {FILES}/eexec || mv \"$LSF_SERVERDIR/eexec\" \"$LSF_SERVERDIR/eexec.site\"
ln -sf {files}/eexec \"$LSF_SERVERDIR/eexec\"
mkdir -p /etc/systemd/system/lsfd.service.d
ln -sf {files}/lsfd.conf /etc/systemd/system/lsfd.service.d/gpufence.conf
systemctl daemon-reload && systemctl enable --now gpufence-lsf
"
    )
}
