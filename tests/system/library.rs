//! The installed files.

use std::process::Command;

use testbed::supplies;

use crate::suite::{Suite, named};

pub fn register(suite: &mut Suite) {
    suite.plain("library", named![it_exports_only_what_slurm_looks_up]);
}

fn it_exports_only_what_slurm_looks_up() {
    let installed = supplies::payload();
    let plugin = installed.path().join("opt/gpufence/lib/gpufence/slurm/gres_gpu.so");
    let symbols = Command::new("nm")
        .args(["--dynamic", "--defined-only", "--just-symbols"])
        .arg(plugin)
        .output()
        .unwrap();
    let symbols = String::from_utf8(symbols.stdout).unwrap();
    let count = |prefix| symbols.lines().filter(|symbol| symbol.starts_with(prefix)).count();
    assert_eq!(["gres_p_", "slurm_spank_", "plugin_", ""].map(count), [15, 4, 3, 22], "{symbols}");
}
