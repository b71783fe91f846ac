//! A whole cluster as its scheduler reports it: which GPUs are free, and why a job waits.
//!
//! A reader for each scheduler turns its commands' output into the [`model`] and a [`request`].
//! [`avail`] and [`why`] know only those, and share one routine for what [`fit`]s.

pub mod avail;
mod fit;
pub(crate) mod input;
mod kubernetes;
pub mod model;
pub(crate) mod pbs;
pub mod read;
mod request;
mod resource;
mod slurm;
pub mod why;
