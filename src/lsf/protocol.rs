//! The protocol between a job's hooks and the service. A hook sends a job id as one line over a Unix socket,
//! and the service replies with one line.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::str::FromStr;

use super::COMMAND_TIMEOUT;

pub const SOCKET: &str = "/run/gpufence/lsf.sock";
const MAX_LINE_BYTES: u64 = 4096;
/// The reply that lets a job start. Any other reply is the reason why it may not.
const GO_AHEAD: &str = "go";

/// The id of an LSF job, written `123`, or `123[4]` for an element of a job array.
#[derive(Clone, Copy, Debug, PartialEq)]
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

/// Why the service did not let a job start.
#[derive(Debug, thiserror::Error)]
pub enum AskError {
    /// The service's own reason why the job cannot start now.
    #[error("{0}")]
    Refused(String),
    #[error("the service at {SOCKET} does not answer: {0}")]
    NoAnswer(io::Error),
}

/// Asks the service to fence `job`, and waits up to a minute for its reply. It fails if the service refuses or does not
/// answer. `None` stands for a task of no job, such as one of `lsrun`, which is refused on a host with GPUs but still
/// has its daemon put into the denial.
pub fn ask(job: Option<JobId>) -> Result<(), AskError> {
    let request = job.map(|id| id.to_string()).unwrap_or_default();
    let reply = send_request(&request).map_err(AskError::NoAnswer)?;
    if reply == GO_AHEAD { Ok(()) } else { Err(AskError::Refused(reply)) }
}

/// Connects to the service, sends it the line `request`, and returns the line that it replies with.
fn send_request(request: &str) -> io::Result<String> {
    let mut stream = UnixStream::connect(SOCKET)?;
    stream.set_read_timeout(Some(3 * COMMAND_TIMEOUT))?;
    // A failed write is no error, since the service may have answered and closed the connection already.
    let _ = stream.write_all(format!("{request}\n").as_bytes());
    read_line(&stream)
}

/// Sends the service's reply: the go-ahead, or the error as a single line of at most 1000 characters. A failure to send
/// is ignored.
pub fn answer(mut stream: &UnixStream, outcome: Result<(), impl fmt::Display>) {
    let line = outcome.map_or_else(|error| error.to_string(), |()| GO_AHEAD.to_owned());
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
