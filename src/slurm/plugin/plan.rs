//! The plan: what slurmd has found out about the node, as it hands that to each slurmstepd.
//!
//! It travels with Slurm's own device list and not through the snapshot, so that the two always describe the same
//! moment.

use std::sync::{Arc, Mutex};

use engine::Engine;
use kernel::stored::Format;
use model::config::{NodeConfig, NvidiaNaming};
use model::grant::{AmdMask, CONTAINER_MASK, Grant, MaskStyle, Variable};
use model::inventory::{Inventory, PciAddress, WITHHELD};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::ffi;
use crate::slurm::numbering::Numbering;
use crate::slurm::registration::Registration;

/// The form in which a plan travels. A slurmd that was not restarted after an upgrade sends its own version.
pub const FORMAT: Format<Result<Arc<Plan>, NoPlan>> = Format::new(1);

/// All that a slurmstepd needs to know about the node in order to fence its step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// The node. Its offered units are those that Slurm was told of, whether or not they are healthy.
    pub inventory: Inventory,
    naming: NvidiaNaming,
    #[serde(default)]
    amd_mask: AmdMask,
    /// The fault of the node for which no new job may have a GPU, if there is one.
    pub withdrawn: Option<String>,
    /// Whether stock Slurm is in charge.
    #[serde(default)]
    pub is_audit: bool,
    /// The GPUs that the configuration kept from new jobs when slurmd started, although Slurm counts them.
    #[serde(default)]
    barred_gpus: Vec<PciAddress>,
    /// Whether it is certain that no job has a shard or MPS share, which gres/gpu would not be told of.
    #[serde(default)]
    pub has_no_shares: bool,
}

/// Why a process has no plan. It is plain text, since slurmd sends it to slurmstepd in place of the plan.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct NoPlan(pub String);

/// What is wrong when Slurm has never given this process a plan.
pub const NOT_LOADED: &str = "slurmd has not loaded gpufence as gres/gpu; restart slurmd, and if that does not help, run `gpufence check`";

static CURRENT: Mutex<Option<Result<Arc<Plan>, NoPlan>>> = Mutex::new(None);

impl Plan {
    /// Makes the plan of a slurmd. Its inventory is the one that was reported to Slurm, or `found` if none was. `found`
    /// is the node as it was discovered, and decides with `config` which GPUs are barred.
    pub fn new(
        found: &Inventory,
        registration: &Registration,
        config: &NodeConfig,
        has_shares: bool,
    ) -> Self {
        let mut inventory =
            registration.reported.as_ref().map_or(found, |reported| &reported.inventory).clone();
        // What was reported may be an earlier slurmd's inventory, with the settings of that time.
        inventory.set_mig_monitor_open(config.nvidia.mig_monitor);
        let counted = inventory.gpus.iter().filter(|gpu| gpu.is_offered()).map(|gpu| gpu.pci);
        Self {
            barred_gpus: counted.filter(|&gpu| why_barred(gpu, found, config).is_some()).collect(),
            inventory,
            naming: config.nvidia.visible_devices,
            amd_mask: config.amd.visible_devices,
            withdrawn: registration.withdrawn.clone(),
            is_audit: registration.is_audit,
            has_no_shares: !has_shares,
        }
    }

    /// Says why the configuration keeps a GPU that Slurm counts from new jobs, if it did when slurmd started and still
    /// does. It is read anew for such a GPU, so a bar ends with its cause, but a new bar needs a restart of slurmd.
    pub fn bar_on(&self, gpu: PciAddress, engine: &Engine) -> Option<String> {
        if !self.barred_gpus.contains(&gpu) {
            return None;
        }
        let (config, mut node) = (Config::of_site(engine).node, self.inventory.clone());
        config.apply_to(&mut node);
        why_barred(gpu, &node, &config)
    }

    /// Returns the site's choices for the masks, as they were when slurmd started.
    pub fn mask_style(&self) -> MaskStyle {
        MaskStyle { nvidia: self.naming, amd: self.amd_mask }
    }

    /// Returns this process's plan, or why it has none.
    pub fn current() -> Result<Arc<Self>, NoPlan> {
        ffi::lock(&CURRENT).clone().unwrap_or_else(|| Err(NoPlan(NOT_LOADED.to_owned())))
    }

    /// Whether Slurm has given this process neither a plan nor a reason why there is none.
    pub fn is_absent() -> bool {
        ffi::lock(&CURRENT).is_none()
    }

    /// Replaces this process's plan.
    pub fn set_current(plan: Result<Self, NoPlan>) {
        *ffi::lock(&CURRENT) = Some(plan.map(Arc::new));
    }

    /// Returns the vendors' variables that point a Prolog or Epilog, which can open every unit, at the job's units.
    /// `indices` are Slurm's numbers for those, such as `0,3`. It is `None` if one is malformed or names no unit.
    pub fn node_wide_variables(&self, indices: &str, numbering: &Numbering) -> Option<Vec<Variable>> {
        let with_index =
            |index| self.inventory.units().find(|found| numbering.index_of(found.unit) == Some(index));
        let held = indices.split(',').map(|index| with_index(index.parse().ok()?));
        let held = Grant::new(&self.inventory, held.collect::<Option<Vec<_>>>()?);
        let mut variables = Grant::of_all(&self.inventory).variables(&held, self.mask_style());
        // These would name all that the script can open, which includes other jobs' units.
        variables.retain(|(name, _)| !name.starts_with("GPUFENCE_") && *name != CONTAINER_MASK);
        Some(variables)
    }
}

/// Says why `config`, which has been applied to `node`, keeps the GPU at `pci` from new jobs, if it does. It does if
/// the GPU is withheld, or if the configuration has a mistake and no good copy.
fn why_barred(pci: PciAddress, node: &Inventory, config: &NodeConfig) -> Option<String> {
    let is_withheld = node.gpus.iter().any(|gpu| gpu.pci == pci && gpu.withheld);
    let mistake = config.mistake.as_ref().filter(|_| config.is_unknown());
    mistake.map(ToString::to_string).or(is_withheld.then(|| WITHHELD.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

    #[test]
    fn a_prolog_counts_the_gpus_that_slurm_is_not_told_of() {
        let mut inventory = mixed_node();
        inventory.gpus.remove(2);
        inventory.gpus[0].withheld = true;
        let offered = inventory.offered().into_iter().rev();
        let numbering =
            Numbering(offered.map(|held| held.unit.own_file().unwrap().number()).zip(0..).collect());
        let plan = Plan { inventory, ..Plan::default() };
        let variables = plan.node_wide_variables("0,2", &numbering).unwrap();
        assert_eq!(variables[0], ("CUDA_VISIBLE_DEVICES", Some("1".to_owned())));
        assert_eq!(variables[1], ("ROCR_VISIBLE_DEVICES", Some("1".to_owned())));
    }
}
