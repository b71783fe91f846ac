//! The command against `rocm-smi`.

use std::path::Path;

use testbed::machine::{Machine, Platform};
use testbed::nodes;

use crate::timing::{alternate, median, times};

const ROCM_SMI: &str = "rocm-smi --showbus --showuniqueid";

pub fn run(platform: &Platform, payload: &Path) {
    println!(
        "{:<24}{:>15}{:>12}{:>14}{:>20}",
        "", "gpufence list", "rocm-smi", "times faster", "gpufence run true"
    );
    for (units, node) in [
        (8, nodes::mi355x("SPX", "NPS1", 1)),
        (32, nodes::partitioned()),
        (64, nodes::mi355x("CPX", "NPS1", 8)),
    ] {
        let machine = Machine::start(platform, payload, &node);
        assert_eq!(
            machine.ok(ROCM_SMI).matches("PCI Bus: 0000").count(),
            units,
            "rocm-smi must do the whole job"
        );
        // First, so that `list` finds a snapshot to look at, as it does on a compute node.
        let unit = if units == 8 { "gpu1" } else { "gpu1p1" };
        let run = median(times(&machine, &format!("gpufence run --units {unit} true"), 100));
        let [ours, theirs] =
            alternate(10, [&|| times(&machine, "gpufence list", 30), &|| times(&machine, ROCM_SMI, 3)]);
        println!(
            "{:<24}{ours:>15.2}{theirs:>12.1}{:>14.0}{run:>20.2}",
            format!("{units} AMD units"),
            theirs / ours
        );
    }
}
