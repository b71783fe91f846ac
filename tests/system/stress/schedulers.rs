//! How the stress tests drive each scheduler. The node has two GPUs of two units each.

use std::ops::Deref;

use testbed::cluster::Cluster;
use testbed::lsf::{Lsf, START_SERVICE};
use testbed::machine::{Machine, as_user};
use testbed::pbs::Complex;

pub trait Scheduler: Deref<Target = Machine> + Sized {
    /// A shell expression for the id of the daemon that runs gpufence's code.
    const DAEMON: &str;
    /// Which processes `kill-at` kills. Each gets a series of kills of its own.
    const VICTIMS: &[&str] = &["child"];
    /// Whether a job is refused when the ledger cannot be written.
    const NEEDS_THE_LEDGER: bool = true;
    /// Whether the scheduler mistakes a process that reuses the id of a job's first process for that job.
    const TAKES_A_STRANGER_FOR_THE_JOB: bool = false;

    /// What starts a new step or task of a job on this node, if the scheduler has such a command.
    const LAUNCHER: &str = "";
    /// A shell condition: a job has been requeued, and must wait although the node is in service.
    const WAS_SENT_BACK: &str = "false";

    fn begin(machine: Machine) -> Self;
    fn submit_for(&self, units: u32, script: &str) -> String;
    /// A shell condition: the job has ended, has been sent back, or finds no room.
    fn is_past(job: &str) -> String;
    fn cancel(&self, job: &str);
    /// Restarts the daemon while running jobs go on. It may fail to start under `wrapper`.
    fn restart(&self, signal: &str, wrapper: &str);
    /// Lets what runs by itself run: the health check, the hook's round, or the service manager.
    fn make_round(&self);
    /// What an administrator does once a damaged GPU has been repaired.
    fn resume(&self) {
        self.ok("gpufence resume gpu0 gpu1");
    }
    /// What the manual says to do after the new files have been installed.
    fn finish_upgrade(&self) {
        self.restart("TERM", "");
    }
    fn require_daemons(&self);
    /// Stops the regular checks, so that only jobs cause gpufence to run.
    fn stop_rounds(&self) {}
}

fn stop(signal: &str, pid: &str) -> String {
    format!("pid={pid}; kill -{signal} $pid || true; while kill -0 $pid 2>/dev/null; do sleep 0.02; done")
}

impl Scheduler for Cluster {
    const DAEMON: &str = "$(</run/started-slurmd)";
    const NEEDS_THE_LEDGER: bool = false;
    const LAUNCHER: &str = "srun";
    const WAS_SENT_BACK: &str = "squeue --noheader --format=%r | grep -q BeginTime";

    fn begin(machine: Machine) -> Self {
        Self::start_with(machine, |files| {
            files.without_extern_step();
            files.check_health_by_hand();
            files.slurm_conf += "KillWait=1\n";
        })
    }

    fn submit_for(&self, units: u32, script: &str) -> String {
        self.user(&format!("sbatch --parsable --gpus={units} --output=/dev/null {script}")).trim().to_owned()
    }

    fn is_past(job: &str) -> String {
        format!("! squeue --noheader --jobs={job} | grep -q . || sinfo --noheader --format=%t | grep -q ^dr")
    }

    fn cancel(&self, job: &str) {
        // A requeue can overtake it.
        self.wait_until(&format!("scancel --quiet {job}; ! squeue --noheader --jobs={job} | grep -q ."));
    }

    fn restart(&self, signal: &str, wrapper: &str) {
        self.ok(&format!(
            "{}; : >/var/log/slurmd.log; {wrapper} daemon.sh start slurmd -D",
            stop(signal, Self::DAEMON)
        ));
        self.wait_until("grep -q 'slurmd started on' /var/log/slurmd.log && scontrol show slurmd");
    }

    fn make_round(&self) {
        self.check_health();
    }

    fn require_daemons(&self) {
        self.ok("daemon.sh check slurmd; daemon.sh check slurmctld");
    }
}

impl Scheduler for Complex {
    const DAEMON: &str = "$(</var/spool/pbs/mom_priv/mom.lock)";
    /// The process that has loaded the library, and then `pbs_python`, whose death PBS takes for consent.
    const VICTIMS: &[&str] = &["child", "parent"];
    const LAUNCHER: &str = "pbsdsh -n 0 --";

    fn begin(machine: Machine) -> Self {
        Self::start(machine)
    }

    fn submit_for(&self, units: u32, script: &str) -> String {
        // pbsdsh needs a CPU, which only the long job of one unit can be sure to get.
        let cpus = u32::from(units == 1);
        self.submit(&format!("-l select=1:ncpus={cpus}:mem=1mb:ngpus={units}"), &format!("exec {script}"))
    }

    fn is_past(job: &str) -> String {
        format!("qstat -xfw {job} | grep -qE 'job_state = [FH]|Not Running|Can Never Run'")
    }

    fn cancel(&self, job: &str) {
        self.wait_until(&format!("qstat -xfw {job} | grep -q 'job_state = F' || ! (qdel {job}; true)"));
    }

    fn restart(&self, signal: &str, wrapper: &str) {
        let signal = signal.replace("TERM", "INT");
        self.ok(&format!("pbs.sh stop-mom {signal}; {wrapper} pbs.sh start-mom -p"));
        self.wait_until("! pbsnodes -v n1 | grep -qE 'state = .*(down|unknown)'");
    }

    fn make_round(&self) {
        let are_stopped = self.run("qmgr -c 'list hook gpufence' | grep -q exechost_periodic").status != 0;
        // MoM would wait two minutes before it ran the stopped rounds again, so a second hook runs them.
        if are_stopped {
            self.qmgr("create hook rounds event=exechost_periodic, freq=2");
            self.qmgr(
                "import hook rounds application/x-python default /opt/gpufence/share/gpufence/pbs_hook.py",
            );
        }
        self.wait_for_round();
        self.wait_until("! pbsnodes -av | grep -q 'state = .*offline'");
        if are_stopped {
            self.qmgr("delete hook rounds");
            self.wait_until("[[ ! -e /var/spool/pbs/mom_priv/hooks/rounds.HK ]]");
        }
    }

    fn finish_upgrade(&self) {
        self.set_up_gpufence();
        self.wait_for_round();
    }

    fn require_daemons(&self) {
        self.ok(&format!("kill -0 {} $(</var/spool/pbs/sched_priv/sched.lock); qstat -B", Self::DAEMON));
    }

    fn stop_rounds(&self) {
        self.qmgr("set hook gpufence event -= exechost_periodic");
        self.wait_until("! grep -q exechost_periodic /var/spool/pbs/mom_priv/hooks/gpufence.HK");
    }
}

impl Scheduler for Lsf {
    const DAEMON: &str = "$(</run/started-gpufence)";
    const VICTIMS: &[&str] = &["any"];
    const TAKES_A_STRANGER_FOR_THE_JOB: bool = true;

    fn begin(machine: Machine) -> Self {
        Self::start(machine)
    }

    fn submit_for(&self, units: u32, script: &str) -> String {
        self.submit(&format!("-R 'rusage[gres_mi355x_dpx={units}]'"), &format!("exec {script}"))
    }

    fn is_past(job: &str) -> String {
        format!(
            "bjobs -UF {job} | grep -qE 'Status <(DONE|EXIT)|pre-exec command exited' || ! lsload -I gres_mi355x_dpx | grep -q ' [34].0$'"
        )
    }

    fn cancel(&self, job: &str) {
        self.wait_until(&format!(
            "bjobs -UF {job} | grep -qE 'Status <(DONE|EXIT)' || ! (bkill -s KILL {job}; true)"
        ));
    }

    fn restart(&self, signal: &str, wrapper: &str) {
        self.write("/run/start-service", START_SERVICE);
        self.run(&format!("{}; {wrapper} bash -e /run/start-service", stop(signal, Self::DAEMON)));
    }

    /// As systemd would, if it was the service that was killed.
    fn make_round(&self) {
        self.ok(&format!("daemon.sh check gpufence || {{ {START_SERVICE}; }}"));
    }

    fn require_daemons(&self) {
        self.ok("pgrep -x lim; pgrep -x res; pgrep -x sbatchd; pgrep -x mbatchd");
    }
}

/// No scheduler: a shell that starts `gpufence run` for each line of a pipe.
pub struct ByHand(Machine);

impl Deref for ByHand {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Scheduler for ByHand {
    const DAEMON: &str = "$(</run/started-bash)";

    fn begin(machine: Machine) -> Self {
        let serve = "exec 3<>/run/jobs; while read -ru 3 id command; do eval \"$command\" 3<&- | (cat; touch /run/ended-$id) & done";
        machine.write("/run/serve", serve);
        machine.ok("mkfifo /run/jobs; daemon.sh start bash /run/serve");
        Self(machine)
    }

    fn submit_for(&self, units: u32, script: &str) -> String {
        let units = if units == 1 { "gpu0p0" } else { "gpu0p1,gpu1p0,gpu1p1" };
        self.write("/run/job", format!("gpufence run --units {units} -- {}", as_user(script)));
        self.ok("echo \"$$ $(</run/job)\" >/run/jobs; echo -n $$")
    }

    fn is_past(job: &str) -> String {
        format!("[[ -e /run/ended-{job} ]]")
    }

    fn cancel(&self, job: &str) {
        self.wait_until(&Self::is_past(job));
    }

    fn restart(&self, signal: &str, wrapper: &str) {
        self.ok(&format!("{}; {wrapper} daemon.sh start bash /run/serve", stop(signal, Self::DAEMON)));
    }

    fn make_round(&self) {}

    fn require_daemons(&self) {
        self.ok("daemon.sh check bash");
    }
}
