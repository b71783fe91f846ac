//! The Slurm plugin. One file plays two parts.
//!
//! As `gres/gpu` it wraps the stock plugin: in slurmd it replaces slurm.conf's placeholders with a
//! record per unit, and hands its [`plan::Plan`] to each slurmstepd. As a SPANK plugin in that
//! slurmstepd it is the [`guard`], which fences each task before it runs, or only looks on for an [`audit`].

#[allow(unsafe_code)]
mod abi;
mod audit;
mod bindings;
mod early;
#[allow(unsafe_code)]
mod gres_entry;
mod guard;
#[allow(unsafe_code)]
mod host;
mod node;
mod plan;
mod refusal;
#[allow(unsafe_code)]
mod slurm_data;
#[allow(unsafe_code)]
mod spank;
#[allow(unsafe_code)]
mod spank_entry;
mod step;
mod verdicts;
