//! The library as a whole.

use std::path::Path;
use std::process::Command;

use testbed::supplies;

use crate::suite::{Suite, named};

pub fn register(suite: &mut Suite) {
    suite.plain("library", named![it_exports_only_what_slurm_looks_up_and_the_header_declares]);
}

/// Returns the names of the symbols that a shared library exports, one on each line.
fn exported_symbols(library: &Path) -> String {
    supplies::run(Command::new("nm").args(["--dynamic", "--defined-only", "--just-symbols"]).arg(library))
}

fn it_exports_only_what_slurm_looks_up_and_the_header_declares() {
    let symbols = if supplies::tests_portable_build() {
        exported_symbols(&supplies::payload().path().join("opt/gpufence/lib/gpufence/slurm/gres_gpu.so"))
    } else {
        // Cargo has built the library for this test program, in the same folder, so no second build is needed.
        exported_symbols(&std::env::current_exe().unwrap().with_file_name("libgpufence.so"))
    };
    let count = |prefix| symbols.lines().filter(|symbol| symbol.starts_with(prefix)).count();
    let header = std::fs::read_to_string(supplies::project().join("c_headers/gpufence.h")).unwrap();
    let declarations = header.lines().filter(|line| line.ends_with(");") && !line.starts_with("typedef"));
    let mut declared: Vec<_> =
        declarations.filter_map(|line| line.split('(').next()?.rsplit([' ', '*']).next()).collect();
    declared.sort_unstable();
    assert_eq!(
        symbols.lines().filter(|symbol| symbol.starts_with("gpufence_")).collect::<Vec<_>>(),
        declared
    );
    assert_eq!(
        ["gres_p_", "slurm_spank_", "plugin_", ""].map(count),
        [15, 5, 3, 23 + declared.len()],
        "{symbols}"
    );
}
