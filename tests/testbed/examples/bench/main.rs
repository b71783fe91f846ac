//! `make bench`: times gpufence beside its peers, on the same synthetic nodes and in one run.
//! Arguments name the parts to run.

mod cluster;
mod command;
mod drain;
mod fence;
mod lsf;
mod others;
mod pbs;
mod slurm;
mod timing;
mod usage;

use std::path::Path;
use std::process::ExitCode;

use testbed::machine::{Cgroups, Platform};
use testbed::supplies::{self, Root};

type Part = (&'static str, fn(&Platform, &Path));
const PARTS: &[Part] = &[
    ("command", command::run),
    ("others", others::run),
    ("fence", fence::run),
    ("slurm", slurm::run),
    ("drain", drain::run),
    ("pbs", pbs::run),
    ("lsf", lsf::run),
    ("cluster", cluster::run),
    ("usage", usage::run),
];

fn main() -> ExitCode {
    let chosen: Vec<_> = std::env::args().skip(1).collect();
    if chosen == [fence::APPLY] {
        fence::apply();
        return ExitCode::SUCCESS;
    }
    let platform = Platform::for_slurm(Root::Benchmark, Cgroups::for_slurm_here());
    if let Some(obstacle) = platform.obstacle() {
        eprintln!("The benchmark cannot run: {obstacle}.");
        return ExitCode::from(2);
    }
    let payload = supplies::payload();
    println!(
        "Milliseconds (means of the middle half), on synthetic nodes and cgroup {}.",
        platform.cgroups.name()
    );
    for (_, run) in PARTS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|one| one == name))
    {
        println!();
        run(&platform, payload.path());
    }
    ExitCode::SUCCESS
}
