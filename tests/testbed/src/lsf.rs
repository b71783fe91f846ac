//! A volclava cluster of one or two hosts inside a [`Machine`], from the installation on this machine.

use std::ops::Deref;
use std::path::PathBuf;

use crate::hardware::Hardware;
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

/// Returns a command that runs `script` as `other`, a second ordinary user, in that user's home `/tmp/other`.
pub fn as_other_user(script: &str) -> String {
    let script = quoted(&format!("cd /tmp/other; export HOME=$PWD; {script}"));
    format!("setpriv --reuid other --regid nogroup --clear-groups bash -ec {script}")
}

/// Returns a command that runs `script` as root on the host `n2`.
pub fn on_second_host(script: &str) -> String {
    format!("second-host.sh bash -ec {}", quoted(script))
}

/// Quotes `text` as one word for the shell.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// How a cluster differs from the usual one, which has the host `n1`, the queues `normal` with our lines and `bare`
/// without, and our esub.
#[derive(Default)]
pub struct Options<'a> {
    /// The hardware of a second host, `n2`. It has its own address, processes, service, `/run`, `/var/log` and cgroups,
    /// and shares LSF's folders, `/etc` and `/tmp`.
    pub second_host: Option<&'a Hardware>,
    /// More lines for the `Parameters` section of lsb.params.
    pub parameters: &'a str,
    /// More lines for the queue `normal`.
    pub normal_queue: &'a str,
    /// Whole `Queue` sections to add to lsb.queues.
    pub more_queues: &'a str,
    /// Whether lsf.conf lacks `LSB_ESUB_METHOD`.
    pub without_esub: bool,
    /// A script for any other change. It runs in the folder of LSF's configuration, before the daemons start.
    pub before_start: &'a str,
}

/// A running cluster. Its scripts run on `n1`.
pub struct Lsf(Machine);

impl Lsf {
    /// Starts the usual cluster of one host, and returns when that takes jobs.
    pub fn start(machine: Machine) -> Self {
        Self::start_with(machine, &Options::default())
    }

    /// Starts a cluster of one host that has nothing of gpufence's, and returns when that takes jobs.
    pub fn stock(machine: Machine) -> Self {
        let lsf = Self(machine);
        lsf.ok(&format!("lsf.sh configure-stock {} n1", installation().unwrap().display()));
        lsf.ok("lsf.sh start-stock");
        lsf.wait_until_open("n1");
        lsf
    }

    /// Starts the usual cluster with a second host, and returns when both take jobs.
    pub fn start_with_two_hosts(machine: Machine, second_hardware: &Hardware) -> Self {
        Self::start_with(machine, &Options { second_host: Some(second_hardware), ..Options::default() })
    }

    /// Starts a cluster as `options` say, and returns when all hosts take jobs. Their elims may not have reported yet.
    pub fn start_with(machine: Machine, options: &Options) -> Self {
        let lsf = Self(machine);
        let mut hosts = vec!["n1"];
        if let Some(hardware) = options.second_host {
            lsf.write("/tmp/n2.tar.gz", hardware.archive());
            lsf.ok("second-host.sh make-apart; second-host.sh plug.sh /tmp/n2.tar.gz");
            hosts.push("n2");
        }
        lsf.ok(&format!("lsf.sh configure {} {}", installation().unwrap().display(), hosts.join(" ")));
        lsf.change_files(options);
        let start = format!("{START_SERVICE}; lsf.sh start");
        lsf.ok(&start);
        if options.second_host.is_some() {
            lsf.ok(&on_second_host(&start));
        }
        for host in hosts {
            lsf.wait_until_open(host);
        }
        lsf
    }

    /// Waits until `host` takes jobs.
    pub fn wait_until_open(&self, host: &str) {
        self.wait_until(&format!("timeout 5 bhosts {host} | grep -q ' ok '"));
    }

    /// Makes the changes to LSF's configuration that `options` ask for.
    fn change_files(&self, options: &Options) {
        let add_after = |pattern: &str, file: &str, lines: &str| {
            format!("echo {} | sed -i '/{pattern}/r /dev/fd/0' {file}", quoted(lines))
        };
        let script = [
            "cd $LSF_ENVDIR",
            &add_after("^Begin Parameters", "lsb.params", options.parameters),
            &add_after("^QUEUE_NAME = normal", "lsb.queues", options.normal_queue),
            &format!("echo {} >>lsb.queues", quoted(options.more_queues)),
            if options.without_esub { "sed -i /^LSB_ESUB_METHOD/d lsf.conf" } else { "" },
            options.before_start,
        ];
        self.ok(&script.join("\n"));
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

    /// Starts a job that runs until it is killed, and returns its id once it has printed a probe.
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

    /// Waits until the job's long form, which has its pending reasons, matches the pattern.
    #[track_caller]
    pub fn wait_for(&self, job: &str, pattern: &str) {
        self.wait_until(&format!("bjobs -UF {job} | grep -q '{pattern}'"));
    }

    /// Returns the job's output, which is empty if its script has never run.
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
            let on_n2 = on_second_host("tail /var/log/*.out");
            eprintln!("{}", self.run(&format!("[[ -p /var/spool/n2.calls/queue ]] && {on_n2}")).stdout);
        }
    }
}
