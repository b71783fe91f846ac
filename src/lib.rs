//! Reports a node's GPUs and GPU partitions by type, and has the kernel keep each job to its own.
//!
//! Data moves one way: [`discover`] reads the hardware into an [`inventory`], a scheduler's choice
//! of units becomes a [`grant`], and the [`fence`] enforces it. The [`ledger`] knows who holds what.
//! [`slurm`], [`pbs`] and [`lsf`] only translate. Beside that flow, [`cluster`] reads a scheduler's own
//! reports to say where GPUs are free and why a job waits, and [`check`] looks for a site's mistakes.
//!
//! Unsafe code is denied except in the modules that allow it by name.

pub mod capture;
pub mod check;
pub mod cluster;
pub mod config;
pub mod discover;
pub mod fence;
#[allow(unsafe_code)]
mod ffi;
pub mod grant;
pub mod inventory;
pub mod ledger;
pub mod listing;
pub mod lsf;
pub mod node;
pub mod os;
pub mod pbs;
pub mod slurm;
pub mod text;
