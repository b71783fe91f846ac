//! Reports the GPUs' faults and warnings, and what keeps them from being noticed.

use std::path::Path;
use std::time::Duration;

use engine::Engine;
use engine::discover::nvml;
use engine::ledger::Entry;
use kernel::process::Process;
use model::config;
use model::inventory::{Gpu, Inventory, Outlook, Vendor};

use super::finding::{Finding, Kind, Step, advice, error, manual, run};
use super::running_jobs;
use crate::text::words::some_of;

pub const UNHEALTHY: Kind = error("gpu-unhealthy", "no new job gets the GPUs that are named here");
const NODE_UNHEALTHY: Kind = Kind { effect: "no new job gets any of this node's GPUs", ..UNHEALTHY };
const DRAINED: Kind = advice("gpu-drained", "no new job gets this GPU");
const INCOMPLETE: Kind = advice("gpu-warning", "only the units that exist now are offered");
const SYMPTOM: Kind = advice("gpu-symptom", "the GPU stays in service, and its jobs may be slower or fail");
const PERSISTENCE: Kind = advice(
    "nvidia-persistence-off",
    "the driver sets the GPU up again for each check and each job, which takes seconds and clears its count of memory errors",
);
const FABRIC_MANAGER: Kind = advice("nvidia-fabric-manager-missing", "CUDA fails with error 802");
const KERNEL_LOG: Kind = advice(
    "kernel-log-unreadable",
    "a GPU stays in service after a fault that shows only as an Xid error in the kernel's log",
);
const OVERDUE: Kind =
    advice("health-check-overdue", "a GPU that becomes unhealthy goes on being given to jobs");

const FIX_THE_CAUSE: &str = "Fix the cause that is named here, and check again.";

/// The shortest time without a health check that is reported.
const SHORTEST_OVERDUE: Duration = Duration::from_secs(15 * 60);
/// The folder in which NVIDIA's driver lists the node's own NVSwitches.
const SWITCHES: &str = "/proc/driver/nvidia-nvswitch/devices";

/// Reports each fault, drain and warning of the node's hardware. GPUs with the same fault share one finding.
pub fn faults_and_warnings(inventory: &Inventory, engine: &Engine) -> Vec<Finding> {
    let node_faults =
        inventory.faults.iter().map(|fault| NODE_UNHEALTHY.at("hardware", fault, manual(FIX_THE_CAUSE)));
    let gpu_faults = inventory.gpus_by_fault().into_iter().map(|(problem, gpus)| Finding {
        kind: UNHEALTHY,
        place: "hardware".to_owned(),
        problem,
        fix: repair_or_withhold_steps(&gpus, engine),
    });
    // An unreadable record has a finding of its own.
    let has_readable_record = engine.problem_with_drains().is_none();
    let drains = inventory.gpus.iter().filter(|_| has_readable_record).filter_map(|gpu| {
        let fix = manual(format!("When the GPU may take jobs again, run `gpufence resume {}`.", gpu.name));
        Some(DRAINED.at("hardware", format!("{} is {}", gpu.name, gpu.drain.as_ref()?), fix))
    });
    let layout_warnings = inventory.warnings.iter().map(|warning| {
        INCOMPLETE.at("hardware", warning, manual("If that is not intended, partition the GPU again."))
    });
    let symptoms = inventory.gpu_warnings().into_iter().map(|warning| {
        SYMPTOM.at(
            "hardware",
            warning,
            manual("If the warning stays, find its cause. docs/health.md explains each warning."),
        )
    });
    node_faults.chain(gpu_faults).chain(drains).chain(layout_warnings).chain(symptoms).collect()
}

/// Reports it if the record of drains cannot be read, since the node then offers no GPU.
pub fn unreadable_drains(engine: &Engine) -> Option<Finding> {
    let fix = manual("Follow \"Recovering from a corrupt record\" in docs/faults.md.");
    Some(NODE_UNHEALTHY.at("hardware", engine.problem_with_drains()?, fix))
}

/// Lists the steps for `gpus`, which share a fault and must not be empty: wait for their jobs if they have any, then
/// repair the GPUs or withhold them. Taken in this order, the steps kill no running job.
fn repair_or_withhold_steps(gpus: &[&Gpu], engine: &Engine) -> Vec<Step> {
    if gpus[0].has_joined_fabric == Some(false) && gpus[0].outlook != Outlook::Damaged {
        return vec![manual(
            "Run `systemctl start nvidia-fabricmanager`. If that fails, read its log; its version must match the driver's. In a rack such as NVL72, the fabric manager runs on the switch trays.",
        )];
    }
    let fault = gpus[0].fault.as_deref().unwrap_or_default();
    if fault.starts_with(nvml::DOES_NOT_START) {
        return vec![manual(
            "Make NVIDIA's driver work, until `nvidia-smi` lists the GPUs. `modprobe nvidia` loads it, and `dmesg` says why that fails. After an upgrade of the driver, the node needs a reboot.",
        )];
    }
    if fault.starts_with(nvml::CANNOT_LOAD) {
        return vec![manual(format!(
            "Install libnvidia-ml.so.1, which comes with NVIDIA's driver and which nvidia-smi uses too. If it is in an unusual folder, give its path as `library` under [nvidia] in {}.",
            config::DEFAULT_PATH
        ))];
    }
    let uses_these_gpus = |entry: &Entry| {
        entry.may_use_any_unit() || entry.gpus.iter().any(|held| gpus.iter().any(|gpu| gpu.pci == held.pci))
    };
    let wait = running_jobs::names(engine, uses_these_gpus)
        .map(|jobs| manual(format!("Before you repair the GPU, wait for {jobs} to end.")));
    let names: Vec<_> = gpus.iter().map(|gpu| gpu.name.as_str()).collect();
    let repair = match gpus[0].outlook {
        Outlook::Damaged => {
            let resume = format!("run `gpufence resume {}`", names.join(" "));
            let step = if gpus[0].awaits_resume {
                format!("This fault is on record from an earlier check, and neither a repair nor a reboot removes the record. When the GPU has been repaired, {resume}, which says whether the fault has gone.")
            } else {
                format!("Repair the GPU, and then {resume}.")
            };
            format!("{step} \"Bring a GPU back\" in docs/runbook.md has each step.")
        }
        Outlook::MayPass => {
            "If the fault does not go away, look at the cooling and at the driver's messages in `dmesg`, or reset the GPU."
                .to_owned()
        }
        Outlook::NeedsSetUp => FIX_THE_CAUSE.to_owned(),
    };
    // Prefer the UUID. Other nodes may share the configuration file, and there a name or a PCI address would
    // withhold a healthy GPU.
    let selectors: Vec<_> = gpus.iter().map(|gpu| format!("{:?}", gpu.uuid_or_address())).collect();
    let scope = if gpus.iter().all(|gpu| gpu.uuid.is_some()) { "" } else { " on this node alone" };
    let withhold = format!(
        "To do without the GPU for good, put `withhold = [{}]` at the top of {}{scope}, or add to the list that is there, and check again. Under Slurm, `check` then prints the steps for lowering Gres= safely. Do not lower it before that, because Slurm would kill the node's GPU jobs.",
        selectors.join(", "),
        config::DEFAULT_PATH
    );
    wait.into_iter().chain([manual(repair), manual(withhold)]).collect()
}

/// Reports it if the last health check is `age` ago, and that is more than three times the `interval` at which one
/// should run and more than a quarter of an hour.
pub fn overdue_health_check(age: Option<Duration>, interval: Duration, fix: &str) -> Option<Finding> {
    let minutes = age.filter(|&age| age > SHORTEST_OVERDUE.max(interval.saturating_mul(3)))?.as_secs() / 60;
    Some(OVERDUE.at(
        "this host",
        format!("gpufence's health check has not run for {minutes} minutes"),
        manual(fix),
    ))
}

/// Checks what NVIDIA's GPUs need besides their driver: persistence mode, a kernel log that root can read, and the
/// fabric manager.
pub fn nvidia_set_up(inventory: &Inventory) -> Vec<Finding> {
    let is_meant_for_jobs =
        |gpu: &&Gpu| gpu.vendor == Vendor::Nvidia && gpu.set_aside.is_none() && !gpu.withheld;
    let gpus: Vec<_> = inventory.gpus.iter().filter(is_meant_for_jobs).collect();
    let mut findings = Vec::new();
    if gpus.is_empty() {
        return findings;
    }
    let names: Vec<_> = gpus.iter().filter(|gpu| gpu.lacks_persistence).map(|gpu| gpu.name.clone()).collect();
    if !names.is_empty() {
        let problem = format!("persistence mode is off on {}", some_of(&names));
        let fix = manual("Enable nvidia-persistenced, without its option --no-persistence-mode.");
        findings.push(PERSISTENCE.at("hardware", problem, fix).then(run("nvidia-smi --persistence-mode=1")));
    }
    if let Some(error) =
        kernel::users::is_root().then(|| kernel::files::open(Path::new("/dev/kmsg")).err()).flatten()
    {
        let fix = manual("If gpufence runs in a container, give the container /dev/kmsg and CAP_SYSLOG.");
        findings.push(KERNEL_LOG.at("/dev/kmsg", error, fix));
    }
    // GPUs before Hopper do not say whether they have joined the fabric, so only the missing service shows it.
    let has_switches = kernel::files::read_names(Path::new(SWITCHES)).is_ok_and(|names| !names.is_empty());
    let is_fabric_manager = |process: Process| process.name().is_some_and(|name| name == "nv-fabricmanage");
    if has_switches
        && gpus.iter().all(|gpu| gpu.has_joined_fabric.is_none())
        && !Process::all().any(is_fabric_manager)
    {
        let problem = "this node has NVSwitches, and no nv-fabricmanager process can be seen";
        findings.push(FABRIC_MANAGER.at(
            "this host",
            problem,
            run("systemctl enable --now nvidia-fabricmanager"),
        ));
    }
    findings
}
