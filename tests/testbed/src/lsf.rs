//! A one-host volclava cluster inside a [`Machine`], from the installation on this machine.

use std::ops::Deref;
use std::path::PathBuf;

use crate::machine::{Machine, as_user};

pub const START_SERVICE: &str = "rm -f /run/gpufence/lsf.sock; daemon.sh start gpufence lsf service
    until [[ -S /run/gpufence/lsf.sock ]]; do daemon.sh check gpufence; sleep 0.02; done";

/// volclava's prefix, if it is installed.
pub fn installation() -> Option<PathBuf> {
    let of_environment =
        std::env::var_os("LSF_SERVERDIR").and_then(|folder| Some(PathBuf::from(folder).parent()?.to_owned()));
    Some(of_environment.unwrap_or("/opt/volclava".into()))
        .filter(|prefix| prefix.join("sbin/sbatchd").exists())
}

pub struct Lsf(Machine);

impl Lsf {
    pub fn start(machine: Machine) -> Self {
        let lsf = Self(machine);
        lsf.ok(START_SERVICE);
        lsf.ok(&format!("lsf.sh {}", installation().unwrap().display()));
        lsf.wait_until("timeout 5 bhosts n1 | grep -q ' ok '");
        lsf
    }

    /// Submits as an ordinary user, and gives the id. The job appends its output to `/tmp/home/ID.INDEX`.
    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> String {
        self.write(
            "/tmp/job.sh",
            format!("#!/bin/bash\nexec &>>/tmp/home/$LSB_JOBID.$LSB_JOBINDEX\n{script}\n"),
        );
        let answer =
            self.ok(&as_user(&format!("cd /tmp/home; HOME=$PWD bsub -o %J.lsf {options} </tmp/job.sh")));
        answer.split(['<', '>']).nth(1).unwrap_or_else(|| panic!("{answer}")).to_owned()
    }

    /// A job that has printed a probe, and runs until it is killed.
    #[track_caller]
    pub fn hold(&self, options: &str) -> String {
        let job = self.submit(options, "open-probe; sleep 1000");
        self.wait_for_output(&job);
        job
    }

    #[track_caller]
    pub fn wait_for_output(&self, job: &str) -> String {
        self.wait_until(&format!("[[ -s /tmp/home/{job}.0 ]]"));
        self.output(job)
    }

    #[track_caller]
    pub fn run_job(&self, options: &str, script: &str) -> String {
        let job = self.submit(options, script);
        self.wait_for(&job, "Status <DONE>");
        self.output(&job)
    }

    /// Until the job's long form, which has its pending reasons, matches the pattern.
    #[track_caller]
    pub fn wait_for(&self, job: &str, pattern: &str) {
        self.wait_until(&format!("bjobs -UF {job} | grep -q '{pattern}'"));
    }

    /// Empty if the job's script has never run.
    pub fn output(&self, job: &str) -> String {
        self.run(&format!("cat /tmp/home/{job}.[0-9]*")).stdout
    }

    #[track_caller]
    pub fn wait_for_index(&self, name: &str, value: &str) {
        self.wait_until(&format!("lsload -I {name} | grep -q ' {value}$'"));
    }

    pub fn service_log(&self) -> String {
        self.ok("cat /var/log/gpufence.out")
    }
}

impl Deref for Lsf {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Drop for Lsf {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "tail /var/log/*.out /var/spool/lsf/log/*; timeout 5 lsload -l; timeout 5 bjobs -u all -p | tail";
            eprintln!("{}", self.run(logs).stdout);
        }
    }
}
