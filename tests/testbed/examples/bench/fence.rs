//! Applying a fence on cgroup v2, against a filter with one rule for each denied file.

use std::fs;
use std::path::Path;
use std::time::Instant;

use kernel::fence::{self, Cgroup, Version};
use model::grant::Rules;
use model::inventory::GuardedMajor;
use testbed::machine::{Cgroups, Machine, Platform};
use testbed::nodes;
use testbed::supplies::Root;

use crate::timing::alternate;

/// The argument with which this program, inside the sandbox, applies one fence.
pub const APPLY: &str = "--apply-a-fence";
const DENIED: u32 = 256;
const CGROUP: &str = "/sys/fs/cgroup/fenced";

pub fn run(_: &Platform, payload: &Path) {
    let platform = Platform { root: Root::Host, cgroups: Cgroups::V2, in_guest: false };
    if let Some(obstacle) = platform.obstacle() {
        return println!("The v2 fence is skipped: {obstacle}.");
    }
    fs::copy(std::env::current_exe().unwrap(), payload.join("opt/testbed/bench")).unwrap();
    let machine = Machine::start(&platform, payload, &nodes::without_gpus());
    let time = |command: String| {
        vec![machine.ok(&format!("mkdir {CGROUP}; {command}; rmdir {CGROUP}")).trim().parse().unwrap()]
    };
    let [ours, theirs] = alternate(
        101,
        [&|| time(format!("bench {APPLY}")), &|| time(format!("filter-tool per-file {CGROUP} {DENIED}"))],
    );
    println!(
        "A v2 fence that denies {DENIED} files: {ours:.3}; one rule per file: {theirs:.2}; {:.0} times faster",
        theirs / ours
    );
}

/// Four scattered files stay open.
pub fn apply() {
    let rules =
        Rules(vec![GuardedMajor { major: 226, spared: [128, 140, 152, 164].into(), reach: DENIED + 3 }]);
    let start = Instant::now();
    fence::apply(&Cgroup { version: Version::V2, path: CGROUP.into() }, &rules).unwrap();
    println!("{}", 1000.0 * start.elapsed().as_secs_f64());
}
