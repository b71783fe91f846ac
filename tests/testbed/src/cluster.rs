//! A Slurm cluster inside a [`Machine`], configured from what `gpufence config slurm` prints.

use std::ops::Deref;

use crate::hardware::{CORES_PER_SOCKET, Hardware, SOCKETS};
use crate::machine::{Cgroups, Machine, Output, as_user};
use crate::probe::Probe;

/// Without a database, 23.11 starts batch jobs only by backfill, hence its short interval.
const BASE: &str = "\
ClusterName=test
SlurmctldHost=n1(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
PriorityType=priority/basic
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
PartitionName=p Nodes=ALL Default=YES
";

/// `cred_expire`, which is also how long a requeued job must wait. Slurm's default is 120.
const CREDENTIAL_SECONDS: u32 = 5;

/// What is printed when a test fails: the jobs that are left, the story of the first few, and the logs' ends.
const POST_MORTEM: &str = r#"timeout 5 squeue --format='%A %T %r priority=%Q start=%S' | head -n 20
for job in $(timeout 5 squeue --noheader --format=%A | head -n 3); do
    grep -hE "(\[|[Jj]ob |JobId=)$job\b" /var/log/slurmctld.log /var/log/slurmd.log | sort | tail -n 60
done
for entry in $(ls /run/gpufence/jobs | head -n 3 | cut -d- -f2); do grep -F "[$entry." /var/log/slurmd.log; done
tail -n 25 /var/log/slurm*.out /var/log/slurmd.log"#;

/// The configuration files, which a test may edit before it starts the cluster.
pub struct Configuration {
    pub slurm_conf: String,
    pub cgroup_conf: String,
    pub plugstack_conf: String,
    pub gres_conf: String,
    pub slurmd_arguments: String,
}

/// One file's part of what `gpufence config slurm` prints.
#[track_caller]
pub fn printed_part(printed: &str, file: &str) -> String {
    let part = printed.split("### ").find_map(|part| part.strip_prefix(file));
    part.unwrap_or_else(|| panic!("no {file} in {printed}")).to_owned()
}

impl Configuration {
    pub fn as_printed(machine: &Machine) -> Self {
        let printed = machine.ok("gpufence config slurm");
        let part = |file| printed_part(&printed, file);
        let node = format!(
            "NodeName=DEFAULT Sockets={SOCKETS} CoresPerSocket={CORES_PER_SOCKET} ThreadsPerCore=2\n"
        );
        let without_gres = if printed.contains("\nNodeName=") { "" } else { "NodeName=n1\n" };
        let cgroups = match machine.platform.cgroups {
            Cgroups::V2 => "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes",
            Cgroups::Systemd => "CgroupPlugin=cgroup/v2",
            _ => "CgroupPlugin=cgroup/v1",
        };
        Self {
            slurm_conf: format!("{node}{without_gres}{}{BASE}", part("slurm.conf")),
            cgroup_conf: format!("{cgroups}{}", part("cgroup.conf")),
            plugstack_conf: part("plugstack.conf"),
            gres_conf: String::new(),
            slurmd_arguments: String::new(),
        }
    }

    /// Replaces the one line of slurm.conf that starts with `start`.
    #[track_caller]
    pub fn replace_line(&mut self, start: &str, new: &str) {
        let old = self.slurm_conf.lines().find(|line| line.starts_with(start)).unwrap();
        self.slurm_conf = self.slurm_conf.replace(&format!("{old}\n"), &format!("{new}\n"));
    }

    pub fn set_gres(&mut self, gres: &str) {
        self.replace_line("NodeName=n1", &format!("NodeName=n1 Gres={gres}"));
    }

    pub fn add_gres(&mut self, gres: &str) {
        let line = self.slurm_conf.lines().find(|line| line.starts_with("NodeName=n1")).unwrap();
        self.replace_line("NodeName=n1", &format!("{line},{gres}"));
    }

    pub fn restart_requeued_jobs_soon(&mut self) {
        self.slurm_conf += &format!("AuthInfo=cred_expire={CREDENTIAL_SECONDS}\n");
    }

    /// slurmd then checks the node's health only when it starts, and a test says when else.
    pub fn check_health_by_hand(&mut self) {
        self.replace_line("HealthCheckInterval=", "HealthCheckInterval=3600");
    }

    pub fn without_extern_step(&mut self) {
        self.replace_line("PrologFlags=", "");
    }

    /// Leaves gpufence out of Slurm.
    pub fn use_stock_slurm(&mut self) {
        self.replace_line("PluginDir=", "");
        self.replace_line("HealthCheckProgram=", "");
        self.plugstack_conf.clear();
    }

    pub fn write(&self, machine: &Machine) {
        machine.write("/etc/slurm/slurm.conf", &self.slurm_conf);
        machine.write("/etc/slurm/cgroup.conf", &self.cgroup_conf);
        machine.write("/etc/slurm/plugstack.conf", &self.plugstack_conf);
        if !self.gres_conf.is_empty() {
            machine.write("/etc/slurm/gres.conf", &self.gres_conf);
        }
    }
}

pub struct Cluster(Machine);

impl Cluster {
    pub fn start(machine: Machine) -> Self {
        Self::start_with(machine, |_| {})
    }

    pub fn start_with(machine: Machine, edit: impl FnOnce(&mut Configuration)) -> Self {
        let mut configuration = Configuration::as_printed(&machine);
        edit(&mut configuration);
        Self::start_from(machine, &configuration)
    }

    /// Returns when the node has registered, whether or not the controller liked what it said.
    pub fn start_from(machine: Machine, configuration: &Configuration) -> Self {
        let cluster = Self::without_slurmd(machine, configuration);
        cluster.start_slurmd(&configuration.slurmd_arguments);
        cluster
    }

    pub fn without_slurmd(machine: Machine, configuration: &Configuration) -> Self {
        let cluster = Self(machine);
        configuration.write(&cluster);
        cluster.ok("mkdir -p /run/munge /run/state /run/spool
            head -c 128 /dev/urandom >/run/munge/key && chmod 400 /run/munge/key
            daemon.sh start munged --foreground --force --key-file /run/munge/key --seed-file /run/munge/seed");
        cluster.wait_until("[[ -S /run/munge/munge.socket.2 ]]");
        if configuration.slurm_conf.contains("accounting_storage/slurmdbd") {
            cluster.ok("slurmdbd.sh");
        }
        cluster.start_controller();
        cluster
    }

    /// Starts slurmctld with a new log, and waits until it is in charge.
    pub fn start_controller(&self) {
        self.ok("rm -f /var/log/slurmctld.*; daemon.sh start slurmctld -D");
        self.wait_until(
            "daemon.sh check slurmctld || exit; grep -qs 'Running as primary' /var/log/slurmctld.log",
        );
    }

    pub fn start_slurmd(&self, arguments: &str) {
        self.ok(&format!("daemon.sh start slurmd -D {arguments}"));
        self.wait_until(
            "daemon.sh check slurmd || exit; scontrol show node n1 | grep -q 'SlurmdStartTime=2'",
        );
    }

    /// Jobs go on. The log starts anew.
    pub fn restart_slurmd(&self) {
        self.ok("daemon.sh stop slurmd; : >/var/log/slurmd.log; daemon.sh start slurmd -D");
        self.wait_until("daemon.sh check slurmd || exit; grep -q 'slurmd started on' /var/log/slurmd.log");
        self.wait_until("scontrol show slurmd");
    }

    /// The node n2, at 127.0.0.2, which gets its configuration from the controller. Its slurmd is not yet started.
    pub fn add_second_node(&self, hardware: &Hardware) {
        self.write("/tmp/n2.tar.gz", hardware.archive());
        self.ok("echo 127.0.0.2 n2 >>/etc/hosts; cp /run/munge/key /tmp/munge.key
            second-host.sh make
            second-host.sh plug.sh /tmp/n2.tar.gz
            second-host.sh second-slurmd.sh");
    }

    pub fn start_second_slurmd(&self) {
        self.ok("second-host.sh sh -ec ': >/var/log/slurmd.log
            echo 0 >/sys/fs/cgroup/devices/cgroup.procs
            daemon.sh start slurmd -D --conf-server n1'");
        self.wait_until(
            "second-host.sh daemon.sh check slurmd || exit
            second-host.sh grep -q 'slurmd started on' /var/log/slurmd.log && scontrol show node n2 | grep -q 'SlurmdStartTime=2'",
        );
    }

    /// Edits slurm.conf with a sed script, and restarts both daemons.
    pub fn restart_with(&self, edit: &str) {
        self.wait_for_empty_queue();
        self.ok(&format!(
            "daemon.sh stop slurmd; daemon.sh stop slurmctld; sed -i '{edit}' /etc/slurm/slurm.conf"
        ));
        self.start_controller();
        self.start_slurmd("");
    }

    #[track_caller]
    pub fn wait_until_drained(&self) {
        self.wait_until("daemon.sh check slurmd || exit; scontrol show node n1 | grep -q 'State=.*DRAIN'");
    }

    /// Follows [`Configuration::restart_requeued_jobs_soon`] and [`Self::wait_until_no_job_runs`].
    ///
    /// Slurm 22.05 purges expired credentials at most every 2 s, and can fail to launch a job that
    /// comes back before its old one is purged.
    pub fn resume_for_requeued_jobs(&self) {
        self.ok(&format!("sleep {}; scontrol update nodename=n1 state=resume", CREDENTIAL_SECONDS + 3));
    }

    /// Runs the health check once, as slurmd would.
    #[track_caller]
    pub fn check_health(&self) {
        self.ok("SLURMD_NODENAME=n1 gpufence slurm-health");
    }

    pub fn is_drained(&self) -> bool {
        self.node("State").contains("DRAIN")
    }

    pub fn drain_reason(&self) -> String {
        self.ok("sinfo --noheader --nodes=n1 --format=%E")
    }

    /// Such as `24.11.5`.
    pub fn release(&self) -> String {
        self.ok("sinfo --version").split_whitespace().last().unwrap().to_owned()
    }

    /// A field of `scontrol show node`.
    pub fn node(&self, key: &str) -> String {
        let shown = self.ok("scontrol show node n1");
        let value = shown.split_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("no {key} in {shown}")).to_owned()
    }

    pub fn slurmd_log(&self) -> String {
        self.ok("cat /var/log/slurmd.log")
    }

    /// Runs a script as an ordinary user. It must succeed.
    #[track_caller]
    pub fn user(&self, script: &str) -> String {
        self.ok(&as_user(script))
    }

    pub fn user_may_fail(&self, script: &str) -> Output {
        self.run(&as_user(script))
    }

    /// What each task of `srun OPTIONS` can open, by rank, on an otherwise idle node.
    #[track_caller]
    pub fn srun_tasks(&self, options: &str) -> Vec<Probe> {
        self.wait_for_empty_queue();
        let mut tasks = Probe::all(&self.user(&format!("srun {options} open-probe")));
        tasks.sort_by_key(|task| task.variable("SLURM_PROCID").map(str::to_owned));
        tasks
    }

    #[track_caller]
    pub fn srun(&self, options: &str) -> Probe {
        self.wait_for_empty_queue();
        Probe::one(&self.user(&format!("srun {options} open-probe")))
    }

    /// The output of a batch job, which must succeed.
    #[track_caller]
    pub fn sbatch(&self, options: &str, script: &str) -> String {
        self.wait_for_empty_queue();
        self.write("/tmp/job.sh", format!("#!/bin/bash\nset -e\n{script}\n"));
        let job = self.user(&format!("sbatch --parsable --output /tmp/job.out {options} /tmp/job.sh"));
        // `sbatch --wait` would look only every few seconds.
        self.wait_for_empty_queue();
        let output = self.ok("cat /tmp/job.out; rm /tmp/job.out");
        assert!(self.ok(&format!("scontrol show job {job}")).contains("JobState=COMPLETED"), "{output}");
        output
    }

    /// Pending jobs may remain.
    #[track_caller]
    pub fn wait_until_no_job_runs(&self) {
        self.wait_until("[[ -z $(squeue --noheader --states=RUNNING,COMPLETING) ]]");
    }

    #[track_caller]
    pub fn wait_for_empty_queue(&self) {
        self.wait_until("[[ -z $(squeue --noheader) ]]");
    }
}

impl Deref for Cluster {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.run(POST_MORTEM).stdout);
        }
    }
}
