//! What follows from holding some units: the files that open, and the variables. All of it is pure.

mod choice;
mod rules;
mod variables;

use crate::inventory::{DeviceFile, Gpu, Inventory, UnitRef};
pub use choice::choose;
pub use rules::Rules;
pub use variables::{BOUND_UNITS_VARIABLE, UNITS_VARIABLE, Variable};

#[derive(Clone, Debug)]
pub struct Grant<'a> {
    inventory: &'a Inventory,
    /// In runtime order, each once.
    units: Vec<UnitRef<'a>>,
}

#[derive(Debug, thiserror::Error)]
pub enum GrantError {
    #[error("this node has no unit {0:?}; `gpufence list` shows those it has")]
    NoSuchUnit(String),
    #[error("{0} is divided; name some of its units: {1}")]
    Divided(String, String),
    #[error("{0} is not offered: {1}")]
    NotOffered(String, String),
}

impl<'a> Grant<'a> {
    pub fn new(inventory: &'a Inventory, units: impl IntoIterator<Item = UnitRef<'a>>) -> Self {
        let mut units: Vec<_> = units.into_iter().collect();
        units.sort_by_key(UnitRef::runtime_order);
        units.dedup();
        Self { inventory, units }
    }

    /// Of every unit in `inventory`, whether or not it is offered.
    pub fn of_all(inventory: &'a Inventory) -> Self {
        Self::new(inventory, inventory.units())
    }

    /// From a list such as `gpu0p1,gpu2`.
    pub fn from_names(inventory: &'a Inventory, names: &str) -> Result<Self, GrantError> {
        let names =
            names.split(',').map(|name| name.trim().to_ascii_lowercase()).filter(|name| !name.is_empty());
        let units: Result<Vec<_>, _> = names.map(|name| find_offered(inventory, name)).collect();
        Ok(Self::new(inventory, units?))
    }

    /// The grant of a job on the same node that holds nothing.
    pub fn emptied(&self) -> Self {
        Self::new(self.inventory, [])
    }

    pub fn gpus(&self) -> impl Iterator<Item = &'a Gpu> {
        self.units.chunk_by(|first, second| first.gpu.pci == second.gpu.pci).map(|held| held[0].gpu)
    }

    pub fn units(&self) -> &[UnitRef<'a>] {
        &self.units
    }

    pub fn names(&self) -> String {
        self.units.iter().map(|held| held.unit.name.as_str()).collect::<Vec<_>>().join(",")
    }

    /// The files without which the units cannot be used.
    pub fn needed_files(&self) -> impl Iterator<Item = DeviceFile> {
        self.units.iter().flat_map(|held| held.unit.files.iter().copied())
    }
}

/// For the log.
impl std::fmt::Display for Grant<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let describe = |held: &UnitRef| format!("{} ({})", held.unit.name, held.identity());
        match self.units.as_slice() {
            [] => f.write_str("no GPU"),
            units => f.write_str(&units.iter().map(describe).collect::<Vec<_>>().join(", ")),
        }
    }
}

fn find_offered(inventory: &Inventory, name: String) -> Result<UnitRef<'_>, GrantError> {
    let found = inventory.units().find(|held| held.unit.name == name);
    let Some(gpu) = found.map(|held| held.gpu).or_else(|| inventory.gpus.iter().find(|gpu| gpu.name == name))
    else {
        return Err(GrantError::NoSuchUnit(name));
    };
    if let Some(reason) = gpu.why_not_offered() {
        return Err(GrantError::NotOffered(name, reason.to_owned()));
    }
    found.ok_or_else(|| {
        let parts: Vec<_> = gpu.units.iter().map(|unit| unit.name.as_str()).collect();
        GrantError::Divided(name, parts.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    #[test]
    fn names_are_read_as_people_type_them() {
        let node = mixed_node();
        assert_eq!(Grant::from_names(&node, "GPU3p1, gpu0,gpu0,").unwrap().names(), "gpu0,gpu3p1");
    }

    #[test]
    fn only_offered_units_are_granted() {
        let mut node = mixed_node();
        node.gpus[1].withheld = true;
        let refusal = |names| Grant::from_names(&node, names).unwrap_err().to_string();
        assert_eq!(refusal("gpu3"), "gpu3 is divided; name some of its units: gpu3p0, gpu3p1");
        assert_eq!(refusal("gpu1"), "gpu1 is not offered: the configuration withholds it");
        assert!(refusal("gpu9").contains("no unit \"gpu9\""));
    }
}
