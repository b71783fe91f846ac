//! The command, against `rocm-smi` and against a loop that only reads the same files.

use std::path::Path;

use testbed::hardware::Hardware;
use testbed::machine::{Machine, Platform};
use testbed::{nodes, supplies};

use crate::timing::{alternate, middle_mean, times};

const ROCM_SMI: &str = "rocm-smi --showbus --showuniqueid";
/// What `list` opens, as the input of `read-files`.
const TRACE: &str = r#"strace -fqq -e open,openat,readlink,readlinkat gpufence list 2>&1 >/dev/null |
    sed -nE 's/^.pid +[0-9]+. //; s/^readlink[^"]*"([^"]*)".*/l\1/p; s/^open[^"]*"([^"]*)".*O_DIRECTORY.*/d\1/p; s/^open[^"]*"([^"]*)".*/f\1/p' |
    grep -E '^./(sys|proc/d|run|etc/gpufence)' >/run/files"#;

/// MI355X, whole or cut.
pub fn node(units: usize) -> Hardware {
    match units {
        1 => nodes::mi355x_at(&[5], "SPX", "NPS1", 1),
        8 => nodes::mi355x("SPX", "NPS1", 1),
        32 => nodes::partitioned(),
        _ => nodes::mi355x_at(&Vec::from_iter(5..5 + units as u32 / 8), "CPX", "NPS1", 8),
    }
}

pub fn run(platform: &Platform, payload: &Path) {
    supplies::compile("read_files.c", &payload.join("opt/testbed/read-files"), &["-O2"]);
    let others = ["list --json", "run true", "check --health", "config slurm", "capture /tmp/capture"];
    print!("{:>6}{:>8}{:>10}{:>8}{:>8}{:>8}", "units", "list", "rocm-smi", "times", "floor", "times");
    println!("{}{:>16}", others.map(|command| format!("{command:>16.14}")).concat(), "verify");
    for units in [1, 8, 32, 64, 640] {
        let machine = Machine::start(platform, payload, &node(units));
        // First, so that `list` finds a snapshot to look at, as it does on a compute node.
        let others = others.map(|command| middle_mean(times(&machine, &format!("gpufence {command}"), 40)));
        let in_job = crate::timing::hyperfine("gpufence verify", 40);
        let verify = middle_mean(crate::timing::parse_times(
            &machine.ok(&format!("gpufence run bash -c \"{in_job}\"")),
        ));
        machine.ok(TRACE);
        // It must do the whole job.
        let has_peer = machine.run(ROCM_SMI).stdout.matches("PCI Bus: 0000").count() == units;
        let [ours, floor, theirs] = alternate(
            10,
            [
                &|| times(&machine, "gpufence list", 30),
                &|| times(&machine, "read-files /run/files", 30),
                &|| if has_peer { times(&machine, ROCM_SMI, 2) } else { vec![f64::NAN] },
            ],
        );
        print!("{units:>6}{ours:>8.2}{theirs:>10.1}{:>8.0}{floor:>8.2}{:>8.1}", theirs / ours, ours / floor);
        println!("{}{verify:>16.2}", others.map(|time| format!("{time:>16.2}")).concat());
    }
}
