//! Tests of the built command and library. One that cannot run here is reported as ignored, with
//! the reason.

mod captures;
mod cluster;
mod fence;
mod hardware;
mod health;
mod library;
mod list;
mod lsf;
mod pbs;
mod slurm;
mod suite;

use std::process::{Command, ExitCode};

use libtest_mimic::Arguments;
use testbed::supplies;

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    if !arguments.list {
        // What is tested is what `make install` would install.
        supplies::run(
            Command::new(env!("CARGO"))
                .args(["build", "--release", "--locked"])
                .current_dir(supplies::project()),
        );
    }
    let mut suite = suite::Suite::new();
    list::register(&mut suite);
    hardware::register(&mut suite);
    health::register(&mut suite);
    captures::register(&mut suite);
    library::register(&mut suite);
    cluster::register(&mut suite);
    fence::register(&mut suite);
    pbs::register(&mut suite);
    lsf::register(&mut suite);
    slurm::register(&mut suite);
    suite.run(&arguments)
}
