//! The service's socket. A caller sends a job id on one line, and gets one line back.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::str::FromStr;

use super::PATIENCE;

pub const SOCKET: &str = "/run/gpufence/lsf.sock";
const MAX_LINE_BYTES: u64 = 4096;
const GO_AHEAD: &str = "go";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobId {
    pub number: u64,
    /// In an array; 0 for any other job.
    pub index: u32,
}

impl JobId {
    /// Reads the id from the variables that LSF gives a job, which `variable` looks up.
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
        // To bjobs, 0 means all jobs.
        if id.number == 0 { Err(()) } else { Ok(id) }
    }
}

/// The inner error is the service's reason why the job cannot start now. `None` is a task of no job.
pub fn ask(job: Option<JobId>) -> io::Result<Result<(), String>> {
    let mut stream = UnixStream::connect(SOCKET)?;
    stream.set_read_timeout(Some(3 * PATIENCE))?;
    // The service may have answered and closed already.
    let _ = stream.write_all(format!("{}\n", job.map(|id| id.to_string()).unwrap_or_default()).as_bytes());
    match read_line(&stream)? {
        answer if answer == GO_AHEAD => Ok(Ok(())),
        reason => Ok(Err(reason)),
    }
}

pub fn answer(mut stream: &UnixStream, outcome: Result<(), String>) {
    let line = outcome.err().as_deref().unwrap_or(GO_AHEAD).replace(char::is_control, " ");
    let _ = stream.write_all(format!("{line:.1000}\n").as_bytes());
}

pub fn read_line(stream: &UnixStream) -> io::Result<String> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    line.strip_suffix('\n').map(str::to_owned).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
