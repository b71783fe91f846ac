//! Our declarations of Slurm's interface, compared by the C compiler with Debian's source packages of Slurm.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use testbed::supplies::{self, Root};

use crate::suite::{Suite, assert_contains, named};

pub fn register(suite: &mut Suite) {
    for root in [Root::Debian12, Root::Debian13] {
        suite.with_slurm_source(
            &root,
            named![our_header_agrees_with_slurms_own, each_kind_of_mistake_in_our_header_is_found],
        );
    }
}

/// Compares the `slurm_abi.h` in the folder `headers` with Slurm's source tree.
fn compare(source: &Path, headers: &Path) -> Output {
    let script = supplies::project().join("scripts/check-slurm-headers.sh");
    Command::new(script).arg(source).arg(headers).output().unwrap()
}

/// Compares a copy of our header, in which `right` is replaced by `wrong`, and returns the complaints.
fn complaints_about_mistake(source: &Path, right: &str, wrong: &str) -> String {
    let (ours, copy) = (supplies::project().join("c_headers"), tempfile::tempdir().unwrap());
    let header = fs::read_to_string(ours.join("slurm_abi.h")).unwrap();
    assert_contains(&header, right);
    fs::write(copy.path().join("slurm_abi.h"), header.replace(right, wrong)).unwrap();
    fs::copy(ours.join("compare_with_slurm.c"), copy.path().join("compare_with_slurm.c")).unwrap();
    let output = compare(source, copy.path());
    assert!(!output.status.success(), "the comparison accepts {wrong:?} in place of {right:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn our_header_agrees_with_slurms_own(source: &Path) {
    let output = compare(source, &supplies::project().join("c_headers"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn each_kind_of_mistake_in_our_header_is_found(source: &Path) {
    for (right, wrong, complaint) in [
        ("char *links;\n\tchar *name;", "char *name;\n\tchar *links;", "GresRecord.links differs in offset"),
        ("int allocated;", "unsigned allocated;", "GresDeviceStart.allocated differs in offset or type"),
        ("void *unused[4];", "void *unused[5];", "middle.cores_per_socket differs in offset"),
        ("ITEM_TASK_PID = 14", "ITEM_TASK_PID = 13", "ITEM_TASK_PID is not Slurm"),
        ("(Bits, int64_t index)", "(Bits, int index)", "slurm_bit_test has another type"),
        ("ADDRESS_OF(init)", "ADDRESS_OF(fini)", "does not compare fini"),
    ] {
        assert_contains(&complaints_about_mistake(source, right, wrong), complaint);
    }
}
