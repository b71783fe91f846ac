//! The library as a whole.

use std::process::Command;

use testbed::supplies;

use crate::suite::{Suite, named};

pub fn register(suite: &mut Suite) {
    suite.plain(
        "library",
        named![
            it_exports_only_what_slurm_looks_up_and_the_header_declares,
            each_part_uses_only_those_before_it
        ],
    );
}

fn it_exports_only_what_slurm_looks_up_and_the_header_declares() {
    let installed = supplies::payload();
    let plugin = installed.path().join("opt/gpufence/lib/gpufence/slurm/gres_gpu.so");
    let symbols = Command::new("nm")
        .args(["--dynamic", "--defined-only", "--just-symbols"])
        .arg(plugin)
        .output()
        .unwrap();
    let symbols = String::from_utf8(symbols.stdout).unwrap();
    let count = |prefix| symbols.lines().filter(|symbol| symbol.starts_with(prefix)).count();
    let header = std::fs::read_to_string(installed.path().join("opt/gpufence/include/gpufence.h")).unwrap();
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

fn each_part_uses_only_those_before_it() {
    let order = "os text ffi inventory config discover grant capture fence ledger node listing slurm pbs lsf cluster check";
    let order: Vec<_> = order.split(' ').collect();
    let uses = supplies::run(
        Command::new("grep")
            .args(["-roP", r"\bcrate::(\w+|\{[\w, ]+)", "."])
            .current_dir(supplies::project().join("src")),
    );
    let rank = |name: &str| {
        order.iter().position(|part| *part == name).unwrap_or_else(|| panic!("{name} is no part"))
    };
    for (file, used) in
        uses.lines().filter(|line| !line.starts_with("./bin/")).filter_map(|line| line.split_once(":crate::"))
    {
        let own = rank(file.split(['/', '.']).nth(2).unwrap());
        assert!(used.trim_start_matches('{').split(", ").all(|name| rank(name) <= own), "{file} uses {used}");
    }
}
