//! The library as a whole.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use testbed::supplies;

use crate::suite::{Suite, named};

pub fn register(suite: &mut Suite) {
    suite.plain(
        "library",
        named![
            it_exports_only_what_slurm_looks_up_and_the_header_declares,
            it_depends_only_on_the_allowed_crates
        ],
    );
}

/// The crates that may be linked into a scheduler's daemon, directly or through another. Whoever audits the library
/// must read each of them, so think before you add one.
const ALLOWED_CRATES: &[&str] = &[
    "libgpufence",
    "gpufence-engine",
    "gpufence-kernel",
    "gpufence-model",
    "libc",
    "log",
    "thiserror",
    "rustix",
    "bitflags",
    "linux-raw-sys",
    "serde",
    "serde_core",
    "serde_json",
    "itoa",
    "memchr",
    "zmij",
    "toml",
    "toml_datetime",
    "toml_parser",
    "serde_spanned",
    "winnow",
];

fn it_depends_only_on_the_allowed_crates() {
    // Procedural macros run in the compiler, and are not linked.
    let options = "tree --locked --offline --package libgpufence --edges normal,no-proc-macro --prefix none";
    let tree =
        supplies::run(Command::new(env!("CARGO")).args(options.split(' ')).current_dir(supplies::project()));
    let linked: BTreeSet<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(linked, ALLOWED_CRATES.iter().copied().collect());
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
