//! A site's Slurm configuration: what it says today, and what it should say.

pub mod conf;
pub mod existing;
pub mod lines;
pub mod names;
pub mod stock;
