//! A PBS complex inside a [`Machine`], from the installation on this machine: the server, the scheduler
//! and a MoM on `n1`, and on request a second MoM on `n2`.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use serde_json::Value;

use crate::hardware::Hardware;
use crate::machine::{Machine, as_user};

/// Returns PBS's prefix, if it is installed.
pub fn installation() -> Option<PathBuf> {
    let settings = fs::read_to_string("/etc/pbs.conf").unwrap_or_default();
    let configured = settings.lines().find_map(|line| line.strip_prefix("PBS_EXEC=")).map(PathBuf::from);
    let prefix = std::env::var_os("PBS_EXEC").map(PathBuf::from).or(configured).unwrap_or("/opt/pbs".into());
    prefix.join("sbin/pbs_server").exists().then_some(prefix)
}

pub struct Complex(Machine);

impl Complex {
    /// Starts a complex of one host that has nothing of gpufence's.
    pub fn stock(machine: Machine) -> Self {
        let prefix = installation().unwrap();
        let complex = Self(machine);
        complex.ok(&format!(
            "echo 'PATH=$PATH:{0}/bin' >/etc/sandbox-environment; pbs.sh server {0}",
            prefix.display()
        ));
        complex
            .wait_until("qmgr -c 'set server job_history_enable=true, flatuid=true, scheduler_iteration=2'");
        complex.ok("pbs.sh start-mom");
        complex.wait_until_free("n1");
        complex
    }

    pub fn start(machine: Machine) -> Self {
        let complex = Self::stock(machine);
        complex.set_up_gpufence();
        complex
    }

    /// Sets gpufence up as the manual says, but with a round every two seconds.
    pub fn set_up_gpufence(&self) {
        self.ok("gpufence config pbs | sed s/freq=60/freq=2/ | sh");
        self.wait_until_settled("");
    }

    /// Turns `pbs_cgroups` on, with only these of its sections.
    pub fn enable_stock_hook(&self, sections: &[&str], vnode_per_numa_node: bool) {
        let shipped = self.ok("qmgr -c 'export hook pbs_cgroups application/x-config default'");
        let mut settings: Value = serde_json::from_str(&shipped).unwrap();
        for (name, section) in settings["cgroup"].as_object_mut().unwrap() {
            section["enabled"] = sections.contains(&name.as_str()).into();
        }
        settings["nvidia-smi"] = "/run/bin/nvidia-smi".into();
        settings["vnode_per_numa_node"] = vnode_per_numa_node.into();
        self.write("/tmp/stock.json", settings.to_string());
        self.qmgr("import hook pbs_cgroups application/x-config default /tmp/stock.json");
        self.qmgr("set hook pbs_cgroups enabled=true");
        self.wait_until("[[ -e /var/spool/pbs/mom_priv/hooks/pbs_cgroups.CF ]] && ! grep -q enabled=false /var/spool/pbs/mom_priv/hooks/pbs_cgroups.HK");
        self.ok("pbs.sh stop-mom INT; pbs.sh start-mom");
        self.wait_until_free("n1");
    }

    /// Replaces the hardware between two rounds, so that no round sees a part of the old and a part of the new.
    pub fn plug(&self, hardware: &Hardware) {
        let mom = "$(</var/spool/pbs/mom_priv/mom.lock)";
        self.run(&format!(
            "kill -STOP {mom}; while pgrep --runstates D,R,S -P {mom} pbs_python; do sleep 0.05; done"
        ));
        self.0.plug(hardware);
        self.run(&format!("kill -CONT {mom}"));
    }

    /// Gives `n1` a vnode definition file with this text, in place of an earlier one, and restarts its MoM.
    pub fn define_vnodes(&self, definitions: &str) {
        self.write("/var/spool/pbs/mom_priv/config.d/site", definitions);
        self.ok("pbs.sh stop-mom INT; pbs.sh start-mom");
    }

    pub fn add_second_host(&self, hardware: &Hardware) {
        self.write("/tmp/n2.tar.gz", hardware.archive());
        self.ok("second-host.sh make
            second-host.sh plug.sh /tmp/n2.tar.gz
            second-host.sh pbs.sh second-mom
            second-host.sh pbs.sh start-mom
            qmgr -c 'create node n2 port=15012'");
        self.wait_until_free("n2");
        self.wait_until_settled("-n2");
    }

    fn wait_until_settled(&self, suffix: &str) {
        self.wait_until(&format!(
            "grep -qs '\"is_settled\":true' /var/spool/pbs{suffix}/mom_priv/gpufence.json"
        ));
    }

    pub fn wait_until_free(&self, vnode: &str) {
        self.wait_for_vnode(vnode, "state = free");
    }

    /// Waits until `pbsnodes` shows a line that matches the pattern.
    #[track_caller]
    pub fn wait_for_vnode(&self, vnode: &str, pattern: &str) {
        self.wait_until(&format!("pbsnodes -v '{vnode}' | grep -q '{pattern}'"));
    }

    /// Waits until the hook has begun and finished a round on `n1`.
    pub fn wait_for_round(&self) {
        let turn = "$(grep -o '\"turn\":[0-9]*' /var/spool/pbs/mom_priv/gpufence.json | cut -d: -f2)";
        let before = self.ok(&format!("echo {turn}"));
        self.wait_until(&format!("(({turn} > {} + 2))", before.trim()));
    }

    pub fn vnodes(&self) -> Value {
        serde_json::from_str::<Value>(&self.ok("pbsnodes -av -F json")).unwrap()["nodes"].take()
    }

    pub fn qmgr(&self, command: &str) {
        self.ok(&format!("qmgr -c '{command}'"));
    }

    /// Submits as an ordinary user, and gives the id. The job appends its output to `/tmp/home/ID`.
    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> String {
        self.write("/tmp/job.sh", format!("#!/bin/bash\nexec &>>/tmp/home/$PBS_JOBID\nset -e\n{script}\n"));
        self.ok(&as_user(&format!("cd /tmp/home; qsub -koe -joe {options} /tmp/job.sh"))).trim().to_owned()
    }

    /// Starts a job that runs until it is deleted, and returns its id once it has printed a probe.
    #[track_caller]
    pub fn hold(&self, options: &str) -> String {
        let job = self.submit(options, "open-probe; sleep 1000");
        self.wait_until(&format!("[[ -s '/tmp/home/{job}' ]]"));
        job
    }

    /// Runs a job, which must succeed, and returns its output.
    #[track_caller]
    pub fn run_job(&self, options: &str, script: &str) -> String {
        self.finish(&self.submit(options, script))
    }

    #[track_caller]
    pub fn finish(&self, job: &str) -> String {
        self.wait_for_job(job, "job_state = [FX]");
        assert_eq!(self.job(job)["Exit_status"], 0, "{}", self.output(job));
        self.output(job)
    }

    pub fn delete(&self, job: &str) {
        self.ok(&format!("qdel '{job}'"));
        self.wait_for_job(job, "job_state = F");
    }

    #[track_caller]
    pub fn wait_for_job(&self, job: &str, pattern: &str) {
        self.wait_until(&format!("qstat -xfw '{job}' | grep -q '{pattern}'"));
    }

    pub fn job(&self, job: &str) -> Value {
        serde_json::from_str::<Value>(&self.ok(&format!("qstat -xf -F json '{job}'"))).unwrap()["Jobs"][job]
            .take()
    }

    /// Returns the job's output, which is empty if it has never run.
    pub fn output(&self, job: &str) -> String {
        self.run(&format!("cat '/tmp/home/{job}'")).stdout
    }

    pub fn mom_log(&self) -> String {
        self.ok("cat /var/spool/pbs*/mom_logs/*")
    }
}

impl Deref for Complex {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Drop for Complex {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "grep -hv ';0100;' /var/spool/pbs*/mom_logs/* | tail -n 30; tail /tmp/home/* /var/log/pbs_*.out; timeout 5 qstat -xsw; timeout 5 pbsnodes -v n1";
            eprintln!("{}", self.run(logs).stdout);
        }
    }
}
