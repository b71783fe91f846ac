//! Slurm: the [`plugin`] that its daemons load, the commands that they start, and the [`site`]'s files.

mod affinity;
pub mod boot;
pub mod cgroups;
pub mod controller;
pub mod gres;
mod numbering;
mod plugin;
mod records;
pub mod registration;
pub mod release;
pub mod site;
