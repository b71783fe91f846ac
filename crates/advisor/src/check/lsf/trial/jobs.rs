//! Submits the test jobs, waits for them, and kills them.

use std::cell::RefCell;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use kernel::files;

use super::claims::RELEASE_DELAY;
use super::cluster::{self, COMMAND_TIMEOUT};
use super::probe::{self, Report};
use super::{Miss, Options, TrialError, failed, not_tried, one_line};
use crate::text::words::quoted;

/// The pause between two questions to LSF about a job.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the output of a job that has ended may take to appear in a shared folder.
const OUTPUT_DELAY: Duration = Duration::from_secs(10);
/// How long we try to kill a job.
const KILL_TIMEOUT: Duration = Duration::from_secs(45);
/// The pause between two of those tries.
const KILL_INTERVAL: Duration = Duration::from_millis(300);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// What a test job does.
#[derive(Clone, Copy)]
pub enum Work {
    /// It runs the probe, and ends.
    Probe,
    /// It runs the probe, and stays until it is killed. If nobody kills it, it ends once the test of suspension
    /// must be over.
    ProbeAndStay,
    /// It runs the probe as a remote task on each of its hosts, with `blaunch` or else with `lsrun`, and ends.
    ProbeInTasks,
}

/// The folder in which the test jobs run, and what all of them have in common.
pub struct Workplace<'a> {
    /// The folder's absolute path.
    pub folder: PathBuf,
    /// The ids of the jobs that were killed, and were not seen to end.
    pub left_over: RefCell<Vec<String>>,
    options: &'a Options,
    is_interrupted: &'a AtomicBool,
}

/// A job that has been submitted. It is killed when this is dropped.
pub struct Job<'a> {
    /// LSF's number for it.
    pub id: String,
    /// The start of the names of its files.
    name: &'a str,
    workplace: &'a Workplace<'a>,
}

impl<'a> Workplace<'a> {
    /// Makes a new folder below the current one, with the probe in it.
    pub fn create(options: &'a Options, is_interrupted: &'a AtomicBool) -> Result<Self, TrialError> {
        let name = PathBuf::from(format!("gpufence-test-{}", std::process::id()));
        let create = || {
            fs::create_dir(&name)?;
            fs::write(name.join(probe::FILE), probe::script(&options.prefix))?;
            std::path::absolute(&name)
        };
        let folder = create().map_err(|cause| TrialError::CannotWrite { path: name.clone(), cause })?;
        Ok(Self { folder, left_over: RefCell::default(), options, is_interrupted })
    }

    /// Returns a command that runs one of LSF's programs in the folder, without the variables that change how `bsub`
    /// answers.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.folder)
            .env("PWD", &self.folder)
            .env_remove("BSUB_QUIET")
            .env_remove("BSUB_BLOCK");
        command
    }

    /// Submits a job that does `work`, with these `arguments` for `bsub` and the chosen queue and hosts. Its files'
    /// names start with `name`. If `bsub` does not take it, the claim is not tried.
    pub fn submit(&'a self, name: &'a str, work: Work, arguments: &[&str]) -> Result<Job<'a>, Miss> {
        self.stop_if_interrupted()?;
        let script = format!("./{name}.sh");
        if let Err(error) = fs::write(self.folder.join(&script), self.script(name, work)) {
            return not_tried(format!("cannot write {script}: {error}"));
        }
        let job_name = format!("gpufence-test-{}-{name}", std::process::id());
        let mut bsub = self.command("bsub");
        bsub.args(["-J", &job_name, "-o", &format!("{name}.lsf")]).args(arguments);
        bsub.args(self.options.queue.iter().flat_map(|queue| ["-q", queue]));
        if !self.options.hosts.is_empty() {
            bsub.args(["-m", &self.options.hosts.join(" ")]);
        }
        let printed = cluster::printed_by(bsub.args(["sh", &script]), COMMAND_TIMEOUT);
        let printed = printed.unwrap_or_else(|error| error.to_string());
        let Some(id) = submitted_id(&printed) else {
            // A bsub that was late or interrupted may have submitted the job all the same.
            let _ = cluster::ask("bkill", &["-J", &job_name]);
            return not_tried(format!(
                "bsub did not take the job: {}",
                one_line(printed.lines().next().unwrap_or(""))
            ));
        };
        Ok(Job { id: id.to_owned(), name, workplace: self })
    }

    /// Returns the script of a job. The file `NAME.out` appears only when it is complete.
    fn script(&self, name: &str, work: Work) -> String {
        let (start, probe) = (probe::START, format!("sh ./{}", probe::FILE));
        let arguments = probe::ARGUMENTS.map(quoted).join(" ");
        let probing = match work {
            Work::Probe | Work::ProbeAndStay => format!("echo \"{start}$1\"; {probe}"),
            Work::ProbeInTasks => format!(
                r#"while [ $# -ge 2 ]; do
    echo "{start}$1"
    if command -v blaunch >/dev/null; then
        blaunch -z "$1" -no-shell {probe} {arguments}
    else
        lsrun -m "$1" {probe} {arguments}
    fi
    shift 2
done"#
            ),
        };
        let longest_test = 3 * self.options.timeout + 2 * RELEASE_DELAY;
        let stay = if matches!(work, Work::ProbeAndStay) { longest_test.as_secs() } else { 0 };
        format!(
            "set -- $LSB_MCPU_HOSTS\n{{\n{probing}\n}} </dev/null >{name}.new 2>&1\nmv {name}.new {name}.out\nexec sleep {stay}\n"
        )
    }

    /// Calls `look` about once a second until it gives a value, and returns that, or `None` once `timeout` is over. The
    /// claim is not tried if the test is interrupted meanwhile.
    pub fn wait<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Result<Option<T>, Miss> {
        let deadline = Instant::now() + timeout;
        loop {
            self.stop_if_interrupted()?;
            match look() {
                None if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL),
                found => return Ok(found),
            }
        }
    }

    /// Says that a claim is not tried if the test has been interrupted.
    pub fn stop_if_interrupted(&self) -> Result<(), Miss> {
        if self.is_interrupted.load(SeqCst) { not_tried("the test was interrupted") } else { Ok(()) }
    }

    /// Returns the text of a file in the folder, or `None` if it is missing or cannot be read.
    fn read(&self, name: &str) -> Option<String> {
        // NFS remembers that a file was missing until the folder is listed again.
        files::read_names(&self.folder).ok()?.iter().find(|found| *found == name)?;
        let bytes = files::read_bytes(&self.folder.join(name), MAX_OUTPUT_BYTES).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Finds the job's number in what `bsub` has printed: `Job <12> is submitted to ...`.
fn submitted_id(printed: &str) -> Option<&str> {
    let id = printed.split_once("> is submitted")?.0.rsplit_once('<')?.1;
    // To LSF's commands, job 0 means all of the user's jobs.
    id.parse::<u64>().is_ok_and(|number| number > 0).then_some(id)
}

impl Job<'_> {
    /// Waits for the job's probes, and returns their reports, of which there is at least one. The claim fails if the job
    /// ends or runs without them, or if our hooks keep sending it back. It is not tried if LSF keeps the job pending.
    pub fn reports(&self) -> Result<Vec<Report>, Miss> {
        let (workplace, id) = (self.workplace, &self.id);
        let timeout = workplace.options.timeout;
        let has_ended = workplace.wait(timeout, || match self.output() {
            Some(_) => Some(false),
            None => self.has_ended().then_some(true),
        })?;
        let delay = if has_ended == Some(true) { OUTPUT_DELAY } else { Duration::ZERO };
        if let Some(output) = workplace.wait(delay, || self.output())? {
            return Report::all_in(&output);
        }
        let seconds = timeout.as_secs();
        if has_ended.is_some() {
            return failed(
                format!("job {id} ended without a result: {}", self.last_message()),
                "Read the job's output and the service's log. The execution hosts must share the current folder.",
            );
        }
        let state = self.state().unwrap_or("unknown".to_owned());
        if self.is_sent_back() || state != "PEND" {
            return failed(
                format!(
                    "job {id} has not got its units within {seconds} s; it is {state} {}",
                    self.pending_reason()
                ),
                "Run `gpufence check lsf` as root on the host, and read the service's log.",
            );
        }
        not_tried(format!("job {id} was still pending after {seconds} s: {}", self.pending_reason()))
    }

    /// Returns what the job's probes have printed, once all of them have finished.
    pub fn output(&self) -> Option<String> {
        self.workplace.read(&format!("{}.out", self.name))
    }

    /// Returns the job's state, such as `RUN`, or `None` if `bjobs` does not give one.
    pub fn state(&self) -> Option<String> {
        // The rows begin with JOBID, USER and STAT.
        let printed = cluster::ask("bjobs", &["-w", &self.id]).ok()?;
        let row = printed.lines().find(|row| row.split_whitespace().next() == Some(&self.id))?;
        row.split_whitespace().nth(2).map(str::to_owned)
    }

    /// Whether `bjobs` says that the job is over.
    fn has_ended(&self) -> bool {
        self.state().is_some_and(|state| ["DONE", "EXIT"].contains(&state.as_str()))
    }

    /// Whether LSF has dispatched the job, and a hook has sent it back to pending. If LSF has dispatched it again by now,
    /// only its history shows that.
    pub fn is_sent_back(&self) -> bool {
        let account = match self.state().as_deref() {
            Some("RUN") => cluster::ask("bhist", &["-l", &self.id]).unwrap_or_default(),
            _ => self.pending_reason(),
        };
        // bhist wraps its lines at any character.
        let account = account.replace(char::is_whitespace, "").to_ascii_lowercase();
        account.contains("pre-execcommandexited") || account.contains("requeue")
    }

    /// Returns LSF's reasons why the job is pending, on one line. They are the indented lines of `bjobs -p`.
    fn pending_reason(&self) -> String {
        let printed = cluster::ask("bjobs", &["-p", &self.id]).unwrap_or_default();
        one_line(&printed.lines().filter(|line| line.starts_with(' ')).collect::<String>())
    }

    /// Returns the last of our messages in the output that LSF has kept for the job, or else says that there is none.
    fn last_message(&self) -> String {
        let output = self.workplace.read(&format!("{}.lsf", self.name)).unwrap_or_default();
        let ours = output.lines().rfind(|line| line.starts_with("gpufence: "));
        ours.map_or("its output has no message from gpufence".to_owned(), one_line)
    }
}

impl Drop for Job<'_> {
    /// Kills the job, and waits until LSF says that it is over, so that no later task can join it. volclava loses a bkill
    /// that arrives while a job is being sent back to pending, so it is repeated. A job that outlasts `KILL_TIMEOUT` is
    /// noted in the workplace.
    fn drop(&mut self) {
        let deadline = Instant::now() + KILL_TIMEOUT;
        while Instant::now() < deadline {
            let _ = cluster::ask("bkill", &[&self.id]);
            if self.has_ended() {
                return;
            }
            std::thread::sleep(KILL_INTERVAL);
        }
        self.workplace.left_over.borrow_mut().push(self.id.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::submitted_id;

    #[test]
    fn only_a_real_job_number_is_believed() {
        assert_eq!(submitted_id("Welcome <7>\nJob <12> is submitted to queue <normal>.\n"), Some("12"));
        assert_eq!(submitted_id("Job <0> is submitted to queue <normal>."), None);
        assert_eq!(submitted_id("gpu: No such queue. Job not submitted."), None);
    }
}
