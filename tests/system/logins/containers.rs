//! The manual's commands for containers, run by an ordinary user inside a fence, with an image from a local folder.

use std::path::PathBuf;

use testbed::machine::{Machine, as_user};
use testbed::nodes;
use testbed::pbs::Complex;
use testbed::probe::Probe;

use crate::manual::blocks;
use crate::suite::{Named, Site, named};

pub const PODMAN: &[Named<fn(&Site)>] = named![podman_gets_the_jobs_units];
pub const APPTAINER: &[Named<fn(&Site)>] = named![apptainer_gets_the_jobs_units];

/// Returns the path of Apptainer's program, if `GPUFENCE_TEST_APPTAINER` names it. A sandbox sees only `/opt` and `/usr`.
pub fn apptainer() -> Option<PathBuf> {
    std::env::var_os("GPUFENCE_TEST_APPTAINER").map(PathBuf::from).filter(|path| path.exists())
}

/// Returns the manual's block of commands that begins with `start`, with the probe as its command.
fn recipe(start: &str) -> String {
    let recipes = blocks("logins.md", "Containers", "sh");
    recipes.iter().find(|block| block.starts_with(start)).unwrap().replace("COMMAND", "/open-probe")
}

/// Makes the folder `/tmp/image`, which has only the probe and its libraries.
fn make_image(machine: &Machine) {
    machine.ok("mkdir -p /tmp/image/{dev,proc,sys,tmp,etc,bin,var/tmp}; cd /tmp/image; cp /opt/testbed/open-probe .; cp /bin/sh /bin/bash bin
        cp --parents -L $(ldd open-probe bin/bash | grep -o '/lib[^ ]*') .; touch etc/{passwd,group}; chown -R nobody .");
}

fn podman_gets_the_jobs_units(site: &Site) {
    let machine = site.machine(&nodes::both_vendors());
    super::real::start_services(&machine);
    make_image(&machine);
    machine.ok("gpufence config logins | sh; echo nobody:100000:65536 | tee /etc/subuid >/etc/subgid
        mknod -m 666 /dev/tty c 5 0; mkdir -p /dev/pts; mount -t devpts devpts /dev/pts");
    // The kernel lets a user mount these only where nothing covers a part of one that is mounted already.
    machine
        .ok("mount --mkdir -t proc proc /run/whole-proc; mount --mkdir -t sysfs -o ro sysfs /run/whole-sys");
    let script = recipe("podman").replace("IMAGE", "--network=none --rootfs /tmp/image");
    // With these variables podman could ask the user's systemd to move it out of the job.
    let session = "HOME=/tmp/home XDG_RUNTIME_DIR=/run/user/65534 DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/65534/bus";
    let output =
        machine.ok(&format!("cd /tmp/home; {session} gpufence run --units gpu2 -- {}", as_user(&script)));
    Probe::one(&output).assert("card0 renderD128", "ROCR=0");
}

fn apptainer_gets_the_jobs_units(site: &Site) {
    let pbs = Complex::start(site.machine(&nodes::mi355x_at(&[5], "QPX", "NPS1", 4)));
    make_image(&pbs);
    let folder = apptainer().unwrap().with_file_name("");
    let script =
        format!("PATH=$PATH:{}; {}", folder.display(), recipe("apptainer").replace("IMAGE", "/tmp/image"));
    let _first = pbs.hold("-l select=1:ngpus=1");
    Probe::one(&pbs.run_job("-l select=1:ngpus=2", &script)).assert("renderD129 renderD130", "ROCR=0,1");
}
