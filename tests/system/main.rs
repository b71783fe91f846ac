//! Tests of the built command and library. One that cannot run here is reported as ignored, with
//! the reason.

mod captures;
mod check;
mod cluster;
mod fence;
mod hardware;
mod headers;
mod health;
mod library;
mod list;
mod logins;
mod lsf;
mod manual;
mod nvidia_mock;
mod packages;
mod pbs;
mod runtimes;
mod slurm;
mod stress;
mod suite;
mod usage;
mod usage_notes;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // The tests spend much of their time waiting for a scheduler, so one more than there are cores can run.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(cores + 1);
    let mut suite = suite::Suite::new();
    list::register(&mut suite);
    hardware::register(&mut suite);
    health::register(&mut suite);
    nvidia_mock::register(&mut suite);
    captures::register(&mut suite);
    headers::register(&mut suite);
    library::register(&mut suite);
    packages::register(&mut suite);
    check::register(&mut suite);
    stress::register(&mut suite);
    cluster::register(&mut suite);
    fence::register(&mut suite);
    runtimes::register(&mut suite);
    usage::register(&mut suite);
    usage_notes::register(&mut suite);
    pbs::register(&mut suite);
    logins::register(&mut suite);
    lsf::register(&mut suite);
    slurm::register(&mut suite);
    suite.run(&arguments)
}
