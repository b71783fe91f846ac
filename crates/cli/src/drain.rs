//! `gpufence drain`: keeps new jobs from some GPUs, under whichever scheduler the node has.

mod wait;

use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use engine::node::drains::Drain;
use gpufence::machine::Machine;
use gpufence::slurm::controller::Controller;
use gpufence::slurm::hold::{self, Occasion, Standing};
use gpufence::slurm::registration::Registration;
use kernel::fence::denial;
use model::config::GpuSelector;
use model::inventory::{Gpu, Inventory, Vendor};

use crate::{output, source};

const MAX_REASON_CHARACTERS: usize = 200;

// The GPUs that a command is about.
#[derive(clap::Args)]
pub struct Gpus {
    /// The GPUs, each by its name, PCI address or UUID
    #[arg(required = true, value_name = "GPU", value_parser = |text: &str| GpuSelector::try_from(text.to_owned()))]
    pub selectors: Vec<GpuSelector>,
}

// The command line of `gpufence drain`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    gpus: Gpus,
    /// The reason for the drain, which other people will see
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    reason: String,
    /// Return only when no job or process has the GPUs, and meanwhile name those that do
    #[arg(long)]
    wait: bool,
}

/// Puts a reason on one line. It fails if nothing is left, or too much.
fn parse_reason(text: &str) -> Result<String> {
    let reason = output::printable(text).split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(!reason.is_empty(), "the reason is empty");
    ensure!(
        reason.chars().count() <= MAX_REASON_CHARACTERS,
        "the reason has more than {MAX_REASON_CHARACTERS} characters"
    );
    Ok(reason)
}

/// Drains the named GPUs, has Slurm keep off them if this is its node, and says what a repartition or reset would need
/// besides. It fails, with nothing changed, unless root runs it outside a job and the node has each of the GPUs. If
/// Slurm cannot be told, it fails but the drain stays. The exit status is 1 in Slurm's audit mode, which obeys no drain.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    require_root_outside_jobs("drain")?;
    // No driver is asked, since that of a GPU which is to be drained may well hang.
    let mut inventory = machine.node().for_running_job();
    arguments.gpus.require_known(&inventory, |_| false)?;
    let at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let drain = Drain { by: person(), at, reason: arguments.reason.clone() };
    machine.engine.drain(&arguments.gpus.among(&inventory), &drain)?;
    machine.engine.mark_drains(&mut inventory);
    let gpus = arguments.gpus.among(&inventory);
    for gpu in &gpus {
        say(&format!("{} is {}", gpu.name, gpu.drain.as_deref().unwrap_or("resumed already")))?;
    }
    let controller = slurm_controller(machine);
    if let Some(controller) = &controller {
        if machine.config.slurm.is_audit() {
            output::complain(
                "this node is in audit mode, so Slurm goes on giving drained GPUs to jobs; drain the whole node with scontrol",
            );
            return Ok(output::status(false));
        }
        let standing = hold::settle(controller, &inventory, Occasion::Person).context(
            "the drain is recorded and no job will start on the GPU, but Slurm could not be told; the next health check tries again",
        )?;
        say(&describe(&standing))?;
    }
    whole_node_notes(&gpus, &inventory, controller.is_some()).iter().try_for_each(|note| say(note))?;
    if arguments.wait {
        wait::until_unused(&arguments.gpus, machine, controller.as_ref())
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

impl Gpus {
    /// Returns the GPUs of `inventory` that the selectors name, each once.
    pub fn among<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Gpu> {
        inventory
            .gpus
            .iter()
            .filter(|gpu| self.selectors.iter().any(|selector| selector.matches(gpu)))
            .collect()
    }

    /// Fails if a selector names no GPU of `inventory`, unless it `is_known_otherwise`.
    pub fn require_known(
        &self,
        inventory: &Inventory,
        is_known_otherwise: impl Fn(&GpuSelector) -> bool,
    ) -> Result<()> {
        for selector in &self.selectors {
            let is_known =
                inventory.gpus.iter().any(|gpu| selector.matches(gpu)) || is_known_otherwise(selector);
            ensure!(is_known, "this node has no GPU {selector}; `gpufence list` shows the GPUs that it has");
        }
        Ok(())
    }
}

/// Fails unless this is root's process and can see every GPU. It leaves the denial of a scheduler's daemon first.
pub fn require_root_outside_jobs(action: &str) -> Result<()> {
    ensure!(kernel::users::is_root(), "only root can {action} a GPU; run this with sudo");
    denial::step_outside()?;
    source::require_outside_fence()
}

/// Returns the name of the person who runs this: whoever has called sudo, or else root.
pub fn person() -> String {
    let name = std::env::var("SUDO_USER").ok().filter(|name| !name.trim().is_empty());
    name.map_or("root".to_owned(), |name| format!("{:.64}", output::printable(name.trim())))
}

/// Returns Slurm's controller, if a slurmd has loaded gpufence since the boot.
pub fn slurm_controller(machine: &Machine) -> Option<Controller<'_>> {
    Registration::load(&machine.engine).map(|_| Controller::remembered(machine))
}

/// Prints one line.
pub fn say(line: &str) -> Result<()> {
    output::print(&(output::printable(line) + "\n"))
}

/// Says how Slurm is kept off the GPUs that are out.
pub fn describe(standing: &Standing) -> String {
    match standing {
        Standing::Held | Standing::BeingTaken => "Slurm gives new jobs only the node's other GPUs.".to_owned(),
        Standing::Postponed(_) => {
            "The node is out of service for another reason. Once it is back, the first health check will keep Slurm off the GPU.".to_owned()
        }
        Standing::NodeDrained(obstacle) => format!("The whole node is drained, since {obstacle}."),
    }
}

/// Returns notes on the changes, such as a reset, for which more than the drained `gpus` must be idle.
fn whole_node_notes(gpus: &[&Gpu], inventory: &Inventory, is_under_slurm: bool) -> Vec<String> {
    let in_service = || inventory.gpus.iter().filter(|gpu| gpu.drain.is_none());
    let is_in_hive =
        |other: &&Gpu| gpus.iter().any(|gpu| gpu.vendor == Vendor::Amd && gpu.links.contains(&other.pci));
    let hive: Vec<_> = in_service().filter(is_in_hive).map(|gpu| gpu.name.as_str()).collect();
    let has_amd_modes = gpus.iter().any(|gpu| gpu.compute_mode.is_some());
    let mut notes = Vec::new();
    if !hive.is_empty() {
        notes.push(format!(
            "If you are going to reset it, also drain {}, because a reset reaches all GPUs of its XGMI hive.",
            hive.join(" ")
        ));
    }
    if has_amd_modes && in_service().any(|gpu| gpu.vendor == Vendor::Amd) {
        notes.push(
            "If you are going to change its memory mode, empty the whole node first. An older driver, such as Linux 6.12's, needs that for a change of the compute mode too."
                .to_owned(),
        );
    }
    if is_under_slurm && gpus.iter().any(|gpu| gpu.compute_mode.is_some() || gpu.vendor == Vendor::Nvidia) {
        notes.push("If you are going to repartition it into other types or counts, Slurm will need a new Gres=, for which the whole node must be empty.".to_owned());
    }
    notes
}
