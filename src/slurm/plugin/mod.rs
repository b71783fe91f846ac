//! The Slurm plugin. Slurm loads the one library in two roles.
//!
//! As `gres/gpu` it wraps Slurm's stock plugin. In slurmd it replaces the GPU records from slurm.conf with one for
//! each unit, and hands its [`plan::Plan`] to each slurmstepd. As a SPANK plugin in that slurmstepd it is the
//! [`guard`], which has each task admitted before it runs, or only looks on for an [`audit`].

#[allow(unsafe_code)]
mod abi;
mod audit;
mod bindings;
mod earlier;
mod early;
#[allow(unsafe_code)]
mod gres_entry;
mod guard;
#[allow(unsafe_code)]
mod host;
mod node;
mod plan;
mod refusal;
mod request;
#[allow(unsafe_code)]
mod slurm_data;
#[allow(unsafe_code)]
mod spank;
#[allow(unsafe_code)]
mod spank_entry;
mod step;
mod verdicts;
