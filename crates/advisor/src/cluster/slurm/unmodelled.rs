//! Finds what bears on the placing of a Slurm job and is not modelled, in the job, its partition and the settings.

use super::job::exclusivity;
use super::record::Record;
use super::site::Site;
use crate::cluster::resource::{Amounts, Resource};

/// The fields of a job that we model, that [`restrictions`] names, or that do not bear on where it can run. Any other
/// field that is set makes the answer uncertain, since a new release of Slurm may add one that does.
const KNOWN_FIELDS: &str = "JobId ArrayJobId ArrayTaskId ArrayTaskThrottle HetJobId HetJobOffset HetJobIdSet JobName SLUID \
    UserId GroupId MCS_label Priority Nice Account QOS WCKey JobState Reason FailedNode Dependency Requeue Restarts \
    BatchFlag ExitCode DerivedExitCode RunTime TimeLimit TimeMin SubmitTime EligibleTime AccrueTime ResizeTime StartTime \
    EndTime CronJob CrontabSpec PreemptEligibleTime PreemptTime SuspendTime SecsPreSuspend LastSchedEval Scheduler \
    Partition AllocNode:Sid ReqNodeList ExcNodeList NodeList SchedNodeList BatchHost StepMgrEnabled NumNodes NumCPUs \
    NumTasks CPUs/Task ReqB:S:C:T TRES ReqTRES AllocTRES NtasksPerN:B:S:C JOB_GRES Nodes CPU_IDs Mem GRES MinCPUsNode \
    MinMemoryNode MinMemoryCPU MinTmpDiskNode Features DelayBoot Prefer Reservation OverSubscribe Exclusive Contiguous \
    Licenses LicensesAlloc Command SubmitLine WorkDir AdminComment SystemComment Comment Extra StdErr StdIn StdOut \
    Switches SegmentSize Power GresEnforceBind GresAllowTaskSharing KillOInInvalidDependent OOMKillStep CpusPerTres \
    MemPerTres TresBind TresFreq TresPerJob TresPerNode TresPerSocket TresPerTask MailUser MailType Container \
    ContainerID SELinuxContext CPU_min_freq CPU_max_freq CPU_governor";
/// The most unknown fields that we name.
const MAX_UNKNOWN_FIELDS: usize = 3;

/// Lists, in words for the user, what may keep the job off nodes that have room for its `amounts`.
pub fn restrictions(job: &Record, amounts: &Amounts, partition: &str, site: &Site) -> Vec<String> {
    let is_set = |key| job.get(key).is_some_and(is_meaningful);
    let of_partition = |key| site.partitions.get(partition).and_then(|partition| partition.get(key));
    let partition_sets = |key| of_partition(key).is_some_and(is_meaningful);
    let shares_gpus =
        ["shard", "mps"].iter().any(|name| amounts.contains_key(&Resource::Gres((*name).to_owned())));
    let sets_tasks_per_socket_or_core =
        job.get("NtasksPerN:B:S:C").is_some_and(|counts| !counts.ends_with(":*:*"));
    let mut allocation =
        of_partition("SelectTypeParameters").into_iter().chain(site.setting("SelectTypeParameters"));
    let uses = [
        (is_set("Licenses"), "licences"),
        (is_set("HetJobId"), "the other parts of a heterogeneous job"),
        (
            ["Contiguous", "Switches", "SegmentSize"].into_iter().any(is_set)
                || partition_sets("ExclusiveTopo"),
            "the network's topology",
        ),
        (is_set("MinTmpDiskNode"), "free temporary disk space"),
        (
            ["ReqB:S:C:T", "TresPerSocket", "GresEnforceBind"].into_iter().any(is_set)
                || sets_tasks_per_socket_or_core
                || allocation.any(|how| how.to_uppercase().contains("SOCKET")),
            "how it is placed on sockets and cores",
        ),
        (shares_gpus, "which GPUs can be shared"),
        (
            matches!(exclusivity(job), Some("USER" | "MCS" | "TOPO")) || partition_sets("ExclusiveUser"),
            "who else uses a node",
        ),
        (
            is_set("Extra") && site.setting_has("SchedulerParameters", "extra_constraints") == Some(true),
            "its --extra",
        ),
    ];
    let is_unknown = |&(key, value): &(&str, &str)| {
        is_meaningful(value) && !KNOWN_FIELDS.split(' ').any(|known| known == key)
    };
    let unknown = job
        .pairs()
        .filter(is_unknown)
        .take(MAX_UNKNOWN_FIELDS)
        .map(|(key, value)| format!("its {key:.40}={value:.40}"));
    uses.into_iter().filter(|&(is_used, _)| is_used).map(|(_, what)| what.to_owned()).chain(unknown).collect()
}

/// Says why the job might start where we see no room, if it might. Once Slurm has given a reason for not starting it,
/// Slurm has tried preemption too.
pub fn overbooking(job: &Record, partition: &str, site: &Site) -> Option<String> {
    let sharing = site.partitions.get(partition).and_then(|partition| partition.get("OverSubscribe"));
    let may_preempt =
        site.setting("PreemptType").is_some_and(|kind| !["preempt/none", "(null)"].contains(&kind));
    if sharing.is_some_and(|how| how.starts_with("FORCE")) || job.get("OverSubscribe") == Some("YES") {
        Some("its partition may give the same CPUs to several jobs (OverSubscribe)".to_owned())
    } else {
        (may_preempt && job.get("Reason").is_none_or(|reason| reason == "None"))
            .then(|| "it may preempt other jobs".to_owned())
    }
}

/// Whether a value says more than that its field is off or at its default.
fn is_meaningful(value: &str) -> bool {
    let words = ["(null)", "N/A", "None", "No", "UNLIMITED", "Unknown"];
    let value = value.split(',').next().unwrap_or_default();
    value.contains(|c: char| !"0*:".contains(c)) && !words.iter().any(|word| word.eq_ignore_ascii_case(value))
}
