//! The protocol between a job's hooks and the service. A hook sends its request as one line over a Unix socket,
//! and the service replies with one line.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::time::Duration;

use engine::Refusal;

pub const SOCKET: &str = "/run/gpufence/lsf.sock";
const MAX_LINE_BYTES: u64 = 4096;
/// How long a hook waits for the reply. The service's own deadline is earlier, whatever `lsf.lag_seconds` is.
const REPLY_TIMEOUT: Duration = Duration::from_secs(370);
/// The reply that lets a job start. Any other reply is the reason why it may not.
const GO_AHEAD: &str = "go";
/// What comes before the reason in the replies for [`Refused::Never`] and [`Refused::NoJob`].
const NEVER: &str = "never: ";
const NO_JOB: &str = "no job: ";

/// The id of an LSF job, written `123`, or `123[4]` for an element of a job array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
    pub number: u64,
    /// The job's index in its array, or 0 if it is not part of one.
    pub index: u32,
}

impl JobId {
    /// Reads the id from `LSB_JOBID` and `LSB_JOBINDEX`, which `variable` looks up. A missing index counts as 0.
    /// Returns `None` if the job's number is missing or 0, or if either is malformed.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        format!("{}[{}]", variable("LSB_JOBID")?, variable("LSB_JOBINDEX").as_deref().unwrap_or("0"))
            .parse()
            .ok()
    }

    /// Reads the id of the job that this process runs for, from its environment.
    pub fn of_this_process() -> Option<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.index == 0 {
            write!(f, "{}", self.number)
        } else {
            write!(f, "{}[{}]", self.number, self.index)
        }
    }
}

impl FromStr for JobId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (number, index) =
            text.strip_suffix(']').and_then(|text| text.split_once('[')).unwrap_or((text, "0"));
        let id = Self { number: number.parse().map_err(drop)?, index: index.parse().map_err(drop)? };
        // Job 0 is refused, because to bjobs that number means all jobs.
        if id.number == 0 { Err(()) } else { Ok(id) }
    }
}

/// What a hook asks of the service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// `PRE_EXEC` asks for the fence of a job that is about to start.
    Start(JobId),
    /// `eexec` asks for the fence of whatever LSF is about to start, which is a job or a task. Under `lsrun` it may not
    /// know the job.
    Eexec(Option<JobId>),
    /// The task starter asks to enter the fence of a running job itself.
    Task(JobId),
    /// Root asks to enter the fence of the newest job that the user with this id has on the host, for a login.
    Login(u32),
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start(id) => write!(f, "{id}"),
            Self::Eexec(Some(id)) => write!(f, "eexec {id}"),
            Self::Eexec(None) => write!(f, "eexec"),
            Self::Task(id) => write!(f, "task {id}"),
            Self::Login(user) => write!(f, "login {user}"),
        }
    }
}

impl FromStr for Request {
    type Err = ();

    fn from_str(line: &str) -> Result<Self, ()> {
        match line.split_once(' ') {
            Some(("eexec", id)) => id.parse().map(|id| Self::Eexec(Some(id))),
            Some(("task", id)) => id.parse().map(Self::Task),
            Some(("login", user)) => user.parse().map(Self::Login).map_err(drop),
            _ if line == "eexec" => Ok(Self::Eexec(None)),
            _ => line.parse().map(Self::Start),
        }
    }
}

/// Why a job or a task has not got its units.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    /// What the job has asked for can never be granted here, so it must end.
    #[error("{0}")]
    Never(String),
    /// The task belongs to no job that its user has on this host, so it runs without a GPU.
    #[error("{0}")]
    NoJob(String),
    /// Another try may succeed.
    #[error("{0}")]
    NotNow(String),
    #[error(
        "the service at {SOCKET} does not answer: {0}; an administrator should check that gpufence-lsf is running"
    )]
    NoAnswer(io::Error),
}

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self::NotNow(refusal.to_string())
    }
}

/// Sends `request` to the service, and waits for its reply. It fails if the service refuses or does not answer.
pub fn ask(request: Request) -> Result<(), Refused> {
    let reply = send_request(&request.to_string()).map_err(Refused::NoAnswer)?;
    if reply == GO_AHEAD {
        return Ok(());
    }
    Err(match (reply.strip_prefix(NEVER), reply.strip_prefix(NO_JOB)) {
        (Some(reason), _) => Refused::Never(reason.to_owned()),
        (_, Some(reason)) => Refused::NoJob(reason.to_owned()),
        _ => Refused::NotNow(reply),
    })
}

/// Connects to the service, sends it the line `request`, and returns the line that it replies with.
fn send_request(request: &str) -> io::Result<String> {
    let mut stream = UnixStream::connect(SOCKET)?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    // A failed write is no error, since the service may have answered and closed the connection already.
    let _ = stream.write_all(format!("{request}\n").as_bytes());
    read_line(&stream)
}

/// Sends the service's reply: the go-ahead, or the error as a single line of at most 1000 characters. A failure to send
/// is ignored.
pub fn answer(mut stream: &UnixStream, outcome: Result<(), Refused>) {
    let line = match outcome {
        Ok(()) => GO_AHEAD.to_owned(),
        Err(Refused::Never(reason)) => format!("{NEVER}{reason}"),
        Err(Refused::NoJob(reason)) => format!("{NO_JOB}{reason}"),
        Err(other) => other.to_string(),
    };
    let line = line.replace(char::is_control, " ");
    let _ = stream.write_all(format!("{line:.1000}\n").as_bytes());
}

/// Reads one line, and returns it without the line break. Anything after it may be lost. It fails if the line is
/// incomplete, is longer than `MAX_LINE_BYTES` or is not UTF-8.
pub fn read_line(stream: &UnixStream) -> io::Result<String> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    line.strip_suffix('\n').map(str::to_owned).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
