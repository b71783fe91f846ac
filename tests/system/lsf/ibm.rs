//! Drives `ibm-lsf.sh`, the stand-in for IBM's LSF.

use serde_json::json;
use testbed::machine::{Machine, Output};

/// The command of a job that prints a probe and runs on.
pub const HOLD: &str = "open-probe; echo running; exec sleep 1000";

/// Has `bjobs` show the job as running.
pub fn tell_lsf(machine: &Machine, id: u32, user: &str, hosts: &str, requirement: &str) {
    let record = json!({
        "JOBID": id.to_string(), "JOBINDEX": "0", "USER": user, "STAT": "RUN", "EXEC_HOST": hosts,
        "EFFECTIVE_RESREQ": requirement, "APPLICATION": "",
    });
    machine.write(&format!("/run/lsf/jobs/{id}"), record.to_string());
}

/// Has `bjobs` be out of date about the job for a time between 0 and 10 s, which the job's id seeds.
pub fn lag(machine: &Machine, id: u32) {
    let microseconds = u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) % 10_000_001;
    machine.ok(&format!("echo $((${{EPOCHREALTIME/./}} + {microseconds})) >/run/lsf/stale/{id}"));
}

/// A job or a task that a daemon has been told to start. It has the stem of its files.
pub struct Launched(String);

/// Has `daemon` start `command`. `before` runs as root in the daemon's child.
pub fn launch(machine: &Machine, daemon: &str, before: &str, command: &str) -> Launched {
    let stem = machine.ok("mktemp -u").trim().to_owned();
    machine.write(&format!("{stem}.settings"), format!("COMMAND='{command}'; {before}"));
    machine.ok(&format!("echo {stem} {stem}.settings >/run/lsf/for-{daemon}"));
    Launched(stem)
}

impl Launched {
    /// Returns when it has ended, or has said that it is running.
    pub fn outcome(&self, machine: &Machine) -> Output {
        let stem = &self.0;
        machine.wait_until(&format!("[[ -s {stem} ]] || grep -qs '^running' {stem}.1"));
        machine.run(&format!("cat {stem}.1; cat {stem}.2 >&2; exit $(cat {stem} 2>/dev/null)"))
    }

    /// Returns when it has written `text` to standard error, and asserts that its command has not run.
    pub fn assert_is_held(&self, machine: &Machine, text: &str) {
        machine.wait_until(&format!("grep -qs '{text}' {}.2", self.0));
        assert_eq!(machine.ok(&format!("[[ ! -e {0} ]]; cat {0}.1", self.0)), "");
    }
}

/// Has sbatchd start a job, and returns its outcome.
pub fn start(machine: &Machine, id: u32, before: &str, command: &str) -> Output {
    launch(machine, "sbatchd", &format!("export LSB_JOBID={id}; {before}"), command).outcome(machine)
}
