//! LSF, which counts units and never says which.
//!
//! The [`elim`] reports the totals. LSF's daemons live where no GPU opens, and a job's unprivileged
//! [`hooks`] call a root [`service`], which asks LSF what the job reserved, chooses units and fences it.

mod audit;
mod bjobs;
pub(crate) mod daemons;
mod earlier;
pub mod elim;
#[allow(unsafe_code)]
mod entry;
mod granting;
pub mod hooks;
pub(crate) mod protocol;
mod requirement;
pub mod resources;
pub mod service;
pub mod site_config;
mod volclava;

use std::time::Duration;

pub use daemons::deny_all;

/// With one of LSF's commands.
const PATIENCE: Duration = Duration::from_secs(20);

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;
