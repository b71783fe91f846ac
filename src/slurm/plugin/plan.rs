//! What slurmd found, as it hands it to each slurmstepd.
//!
//! It travels with Slurm's own device list rather than through the snapshot, so the two always
//! describe the same moment.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::config::{Config, NvidiaNaming};
use crate::ffi;
use crate::grant::{Grant, Variable};
use crate::inventory::{Inventory, PciAddress};
use crate::slurm::numbering::Numbering;
use crate::slurm::registration::Registration;

/// The version of the form in which a plan travels. A slurmd that was not restarted after an upgrade sends its own.
pub const FORMAT: u32 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// The units that Slurm was told of are those on offer here, whether or not they are healthy.
    pub inventory: Inventory,
    pub naming: NvidiaNaming,
    /// Why no new job may have a GPU, by a fault of the node.
    pub withdrawn: Option<String>,
    /// Whether stock Slurm is in charge.
    #[serde(default)]
    pub is_audit: bool,
    /// The GPUs that the configuration keeps from new jobs although Slurm counts them, each with the reason.
    #[serde(default)]
    pub barred: Vec<(PciAddress, String)>,
    /// Whether it is certain that no job has a shard or MPS share, which gres/gpu would not be told of.
    #[serde(default)]
    pub has_no_shares: bool,
}

pub const NOT_LOADED: &str = "slurmd has not loaded gpufence as gres/gpu; restart it, and see `gpufence config slurm` for GresTypes and PluginDir";

static CURRENT: Mutex<Option<Result<Arc<Plan>, String>>> = Mutex::new(None);

impl Plan {
    /// `found` is the node as this slurmd has found it, which need not be what it has reported.
    pub fn new(found: &Inventory, registration: &Registration, config: &Config, has_shares: bool) -> Self {
        let inventory = registration.reported.as_ref().map_or(found, |reported| &reported.inventory).clone();
        let offered = inventory.gpus.iter().filter(|gpu| gpu.is_offered());
        Self {
            barred: offered.filter_map(|gpu| Some((gpu.pci, why_barred(gpu.pci, found, config)?))).collect(),
            inventory,
            naming: config.nvidia.visible_devices,
            withdrawn: registration.withdrawn.clone(),
            is_audit: registration.is_audit,
            has_no_shares: !has_shares,
        }
    }

    /// Says why a new job may not have `gpu`. A bar ends with its cause, without a restart of slurmd.
    pub fn bar_on(&self, gpu: PciAddress) -> Option<String> {
        self.barred.iter().find(|(barred, _)| *barred == gpu)?;
        let (config, mut node) = (Config::of_site(), self.inventory.clone());
        config.apply_to(&mut node);
        why_barred(gpu, &node, &config)
    }

    /// This process's plan, or why it has none.
    pub fn current() -> Result<Arc<Self>, String> {
        ffi::lock(&CURRENT).clone().unwrap_or_else(|| Err(NOT_LOADED.to_owned()))
    }

    pub fn set_current(plan: Result<Self, String>) {
        *ffi::lock(&CURRENT) = Some(plan.map(Arc::new));
    }

    /// For a Prolog or Epilog, which can open every unit. `indices` are Slurm's, such as `0,3`.
    pub fn node_wide_variables(&self, indices: &str, numbering: &Numbering) -> Option<Vec<Variable>> {
        let with_index =
            |index| self.inventory.units().find(|held| numbering.index_of(held.unit) == Some(index));
        let held = indices.split(',').map(|index| with_index(index.parse().ok()?));
        let held = Grant::new(&self.inventory, held.collect::<Option<Vec<_>>>()?);
        let mut variables = Grant::of_all(&self.inventory).variables(&held, self.naming);
        variables.retain(|(name, _)| !name.starts_with("GPUFENCE_"));
        Some(variables)
    }
}

fn why_barred(pci: PciAddress, node: &Inventory, config: &Config) -> Option<String> {
    let is_withheld = node.gpus.iter().any(|gpu| gpu.pci == pci && gpu.withheld);
    let mistake = config.mistake.as_ref().filter(|_| config.is_unknown());
    mistake.map(ToString::to_string).or(is_withheld.then(|| "the configuration withholds it".to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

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
