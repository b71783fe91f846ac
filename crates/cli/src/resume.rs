//! `gpufence resume`: lets drained and repaired GPUs be offered again, as whatever they are now.

use std::collections::BTreeMap;
use std::process::ExitCode;

use advisor::setup::slurm::existing::{self, ExistingConfig};
use advisor::setup::slurm::{lines, new_types};
use anyhow::{Context, Result};
use engine::events::EventKind;
use engine::node::cards::Card;
use engine::node::outage;
use gpufence::machine::Machine;
use gpufence::slurm::controller::Controller;
use gpufence::slurm::gres::{self, Agreement, Gres};
use gpufence::slurm::hold::{Occasion, Standing};
use gpufence::slurm::registration::Registration;
use model::config::GpuSelector;
use model::inventory::{Gpu, Inventory};

use crate::drain::{self, Gpus, say};
use crate::{output, slurm};

// The command line of `gpufence resume`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    gpus: Gpus,
}

/// Ends the drains of the named GPUs and takes them off the record of damage, discovers the node again, tells Slurm if
/// this is its node, and prints what each GPU offers now. The exit status is 1 if one is not offered, or if gpufence
/// keeps Slurm's node out. It fails, with nothing changed, unless root runs it outside a job and each of the GPUs is in the
/// node or on record.
pub fn main(Arguments { gpus: chosen }: &Arguments, machine: &Machine) -> Result<ExitCode> {
    drain::require_root_outside_jobs("resume")?;
    // Damage that shows only once must be on record before the record is cleared.
    let (engine, before) = (&machine.engine, machine.node().renew_snapshot_between_checks());
    let is_absent = |card: &Card| !before.gpus.iter().any(|gpu| card.is(gpu));
    let names_absent_card =
        |selector: &GpuSelector, card: &Card| card.is_named_by(selector) && is_absent(card);
    let on_record = engine.cards_on_record();
    chosen
        .require_known(&before, |selector| on_record.iter().any(|card| names_absent_card(selector, card)))?;
    let gpus = chosen.among(&before);
    let ended = engine.resume(|card| {
        gpus.iter().any(|gpu| card.is(gpu))
            || chosen.selectors.iter().any(|selector| names_absent_card(selector, card))
    })?;
    for (card, _) in ended.iter().filter(|(card, _)| is_absent(card)) {
        say(&format!("The card that was at {} is not in this node, and is no longer on record.", card.pci))?;
    }

    let now = machine.node().renew_snapshot_between_checks();
    let mut is_fine = true;
    for gpu in now.gpus.iter().filter(|gpu| gpus.iter().any(|resumed| resumed.pci == gpu.pci)) {
        let causes: Vec<_> =
            ended.iter().filter(|(card, _)| card.is(gpu)).map(|(_, cause)| cause.as_str()).collect();
        if !causes.is_empty() && gpu.problem().is_none() {
            let text = format!(
                "resumed by {}; it had been out for this reason: {}",
                drain::person(),
                causes.join("; ")
            );
            engine.record_event(EventKind::Return, Some(gpu), &text);
        }
        say(&describe(gpu))?;
        is_fine &= gpu.is_offered();
    }
    if let Some(controller) = drain::slurm_controller(machine) {
        is_fine &= tell_slurm(&controller, &now)?;
    }
    Ok(output::status(is_fine))
}

/// Says whether `gpu` is offered, and with which types of units.
fn describe(gpu: &Gpu) -> String {
    if let Some(reason) = gpu.why_not_offered() {
        return format!("{} is not offered: {reason}", gpu.name);
    }
    let mut counts = BTreeMap::<_, usize>::new();
    gpu.units.iter().for_each(|unit| *counts.entry(&unit.type_name).or_default() += 1);
    let counts: Vec<_> = counts.iter().map(|(name, count)| format!("{count} x {name}")).collect();
    format!("{} is offered. It has {}.", gpu.name, counts.join(", "))
}

/// Does what Slurm's health check does, says what that means for the node, and returns false if gpufence keeps the
/// node out of service.
fn tell_slurm(controller: &Controller, now: &Inventory) -> Result<bool> {
    let standing = slurm::check_and_tell(controller, Occasion::Person).context(
        "the GPUs are resumed on this node, but Slurm could not be told; the next health check tries again",
    )?;
    let node = controller.commands.show_node()?;
    match (&standing, node.outage_reason()) {
        (Standing::NodeDrained(_), _) => say(&drain::describe(&standing))?,
        (_, Some(reason)) => {
            say(&format!("The node is out of service in Slurm: {reason}"))?;
            if !reason.starts_with(outage::PREFIX) {
                let name = controller.commands.node_name();
                say(&format!(
                    "When it may take jobs again, run `scontrol update nodename={name} state=resume`."
                ))?;
            }
        }
        (_, None) => {}
    }
    new_gres_advice(controller, now).iter().try_for_each(|line| say(line))?;
    Ok(node.outage_reason().is_none_or(|reason| !reason.starts_with(outage::PREFIX)))
}

/// Returns the lines that say how to give Slurm the node's new `Gres=`. There are none if the present one is right, or
/// if a fault hides some units.
fn new_gres_advice(controller: &Controller, now: &Inventory) -> Vec<String> {
    let registered =
        Registration::load(&controller.machine.engine).and_then(|registration| registration.gres);
    let (configured, mut now) = (Gres::parse_list(&registered.unwrap_or_default()), now.clone());
    now.gpus.iter_mut().for_each(Gpu::treat_as_healthy);
    if !matches!(gres::compare(&configured, &now), Agreement::Differs(_)) || !now.all_faults().is_empty() {
        return Vec::new();
    }
    let (commands, name) = (&controller.commands, controller.commands.node_name());
    let path = commands.conf().or_else(existing::find_slurm_conf);
    let existing = path.and_then(|path| ExistingConfig::read(&path, name).ok()).unwrap_or_default();
    let mut advice = vec![
        "Slurm needs a new Gres=, and kills the node's GPU jobs when that changes. So wait until the node is empty.".to_owned(),
    ];
    advice.extend(match &existing.node_line {
        Some(line) => [
            format!("Then set this for {name} at {}, and run `scontrol reconfigure`:", line.place),
            format!("  Gres={}", lines::required_gres(&now, &existing)),
        ],
        None => {
            let others = configured.iter().filter(|gres| gres.name != "gpu").map(|gres| format!(",{gres}"));
            [
                format!("Then stop slurmd, run `scontrol delete nodename={name}`, and start slurmd with this in --conf:"),
                format!("  Gres={}{}", gres::value(&now), others.collect::<String>()),
            ]
        }
    });
    advice.extend(new_types::lacking_settings(&configured, &now, &existing, commands));
    advice
}
