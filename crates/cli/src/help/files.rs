//! The files that more than one command's page names, each with what it holds.

/// A path, and what the file or folder holds.
type File = (&'static str, &'static str);

pub const SETTINGS: File =
    ("/etc/gpufence/config.toml", "The settings, which are all optional. See gpufence.toml(5).");
pub const SNAPSHOT: File =
    ("/run/gpufence/inventory.json", "The snapshot: the node's GPUs and units as the last check found them.");
pub const LEDGER: File = ("/run/gpufence/jobs/", "The ledger: the record of which job has which unit.");
pub const DRAINS: File = ("/var/lib/gpufence/drained.json", "The GPUs that an administrator has drained.");
pub const DAMAGE: File =
    ("/var/lib/gpufence/damaged.json", "The damaged GPUs, which wait for a repair and `gpufence resume`.");
pub const EVENTS: File = ("/var/lib/gpufence/events.jsonl", "The record of faults, drains and returns.");
pub const JOB_RECORDS: File = (
    "/run/gpufence/usage/, /var/lib/gpufence/usage/",
    "The records of what running and finished jobs have used. Only root and a job's owner can read them.",
);
pub const DRIVERS: File = ("/sys, /proc/driver/nvidia", "Where the drivers describe the GPUs.");
pub const CGROUPS: File = ("/sys/fs/cgroup", "The cgroups, which hold the fences.");
pub const SLURM_CONF: File = (
    "slurm.conf, gres.conf",
    "Slurm's configuration. It is taken from --slurm-conf or SLURM_CONF, or else from slurmd's cache or a usual place.",
);
pub const LSF_SOCKET: File =
    ("/run/gpufence/lsf.sock", "The socket on which LSF's hooks ask the service for a job's units.");
