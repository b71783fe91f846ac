//! Slurm: the [`plugin`] that its daemons load, the commands that they start, and the [`site`]'s files.

mod affinity;
pub mod boot;
pub mod controller;
pub mod gres;
pub mod health;
mod numbering;
mod plugin;
mod records;
mod release;
pub mod site;
