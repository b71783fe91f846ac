//! Fuzz targets for gpufence's readers of files and of the schedulers' output.
//!
//! A target is a function that gives its input to a reader, and panics if the result breaks a property. To add one,
//! list it in `TARGETS` and put some valid inputs into a folder of the same name in `seeds/`.

// A plain build, such as that of a release, has no use for this crate and leaves it empty.
#![cfg(any(test, feature = "libfuzzer"))]
#![forbid(unsafe_code)]

mod cluster;
mod config;
mod files;
mod lsf;
mod pbs;
mod slurm;
mod stored;

use std::sync::LazyLock;

/// What a reader made of an input. An error means that it refused the input, which is not a fault.
type Outcome = Result<(), Box<dyn std::error::Error>>;
/// A function that gives an input to a reader and checks the result.
type Target = fn(&[u8]) -> Outcome;

/// Every target with its name, in alphabetical order.
const TARGETS: &[(&str, Target)] = &[
    ("capture", stored::capture),
    ("config", config::config_toml),
    ("kubernetes_output", cluster::kubernetes_output),
    ("ledger_entry", stored::ledger_entry),
    ("lsf_conf", lsf::conf_file),
    ("lsf_output", cluster::lsf_output),
    ("lsf_requirement", lsf::requirement),
    ("pbs_exec_vnode", pbs::exec_vnode),
    ("pbs_output", cluster::pbs_output),
    ("pbs_select", pbs::select),
    ("slurm_conf", slurm::conf_files),
    ("slurm_gres", slurm::gres_value),
    ("slurm_host_list", slurm::host_list),
    ("slurm_output", cluster::slurm_output),
    ("snapshot", stored::snapshot),
];

/// Runs the target that the variable `GPUFENCE_FUZZ_TARGET` names on one input.
pub fn run_chosen_target(input: &[u8]) {
    static CHOSEN: LazyLock<Target> = LazyLock::new(find_chosen_target);
    if let Err(refusal) = CHOSEN(input) {
        // The message quotes parts of the input, so the code that words it is tested too.
        assert!(!refusal.to_string().is_empty(), "a refusal gives no reason");
    }
}

/// Returns the target that the variable `GPUFENCE_FUZZ_TARGET` names, and panics if there is none.
fn find_chosen_target() -> Target {
    let chosen = std::env::var("GPUFENCE_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == chosen);
    found.expect("GPUFENCE_FUZZ_TARGET must name a folder in tests/fuzz/seeds").1
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use kernel::files::read_names;

    use super::TARGETS;

    const SEEDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds");

    /// `make fuzz` learns the targets' names from the folders, so it would skip a target that has none.
    #[test]
    fn each_target_has_a_folder_of_seeds() {
        let names: Vec<_> = TARGETS.iter().map(|(name, _)| *name).collect();
        assert_eq!(read_names(SEEDS.as_ref()).unwrap(), names);
    }

    /// A seed that is refused, as after a change of format, would never reach the code behind the reader.
    #[test]
    fn each_target_accepts_its_seeds() {
        for (name, target) in TARGETS {
            for entry in fs::read_dir(Path::new(SEEDS).join(name)).unwrap() {
                let seed = entry.unwrap().path();
                println!("Running {name} on {}", seed.display());
                target(&fs::read(&seed).unwrap()).unwrap();
            }
        }
    }
}
