//! The ways in which reading a scheduler's output can fail.
//!
//! Each message is complete by itself. An error that wraps another keeps it in a field and prints it as part
//! of its own message. It does not also return it from `source()`, or the command would print it twice.

use std::io;
use std::path::PathBuf;

use gpufence::lsf::requirement::RequirementError;

use super::input::{MAX_BYTES, MAX_RECORD_BYTES};
use super::model::Scheduler;
use super::pasted::OtherOutput;
use crate::text::lines;
use crate::text::words::some_of;

/// The commands whose output we read, for messages.
const KNOWN_COMMANDS: &str =
    "`scontrol show`, `pbsnodes -av`, `qstat -f`, `qmgr`, `bhosts -l`, `bjobs -UF` or `kubectl get -o json`";

/// The result of reading a scheduler's output.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a scheduler's output could not be obtained or understood.
///
/// The first few variants only say where a problem is, and hold the problem itself as `cause`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    InFile { path: PathBuf, cause: Box<Error> },
    #[error("`{command}`: {cause}")]
    InCommand { command: String, cause: Box<Error> },
    #[error("line {line}: {cause}")]
    AtLine { line: usize, cause: Box<Error> },
    #[error("job {id}: {cause}")]
    InJob { id: String, cause: Box<Error> },
    #[error("vnode {name}: {cause}")]
    InVnode { name: String, cause: Box<Error> },
    #[error("in the record of {name:.64}, which ends here: {cause}")]
    InSlurmRecord { name: String, cause: Box<Error> },
    #[error("{name:.253}: {cause}")]
    InKubernetesObject { name: String, cause: Box<Error> },

    #[error("found none of {} on PATH; run this on a host with the scheduler's commands, or give their saved output with --from", .0.join(", "))]
    NoClientFound(Vec<&'static str>),
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    AllClientsFailed(Vec<Error>),
    #[error("{0}")]
    Io(io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is larger than the limit of {} GiB", MAX_BYTES >> 30)]
    TooLarge,
    #[error("a record or line is longer than the limit of {} MiB", MAX_RECORD_BYTES >> 20)]
    RecordTooLong,
    #[error("the output ends in the middle of this record; save it again, whole")]
    TruncatedRecord,
    #[error("the output ends too early; save it again, whole")]
    Truncated,
    #[error("{}", lines::ONLY_CARRIAGE_RETURNS)]
    OnlyCarriageReturns,
    #[error("it is not JSON: expected `{expected}`")]
    NotJson { expected: char },
    #[error("{:.200}", without_position(.0))]
    Json(serde_json::Error),
    #[error("it is not the output of {KNOWN_COMMANDS}")]
    UnknownFormat,
    #[error("it is not the output of {KNOWN_COMMANDS}, none of which begins with `{0:.40}`")]
    UnknownText(String),
    #[error(transparent)]
    OtherOutput(#[from] OtherOutput),
    #[error("`{0:.40}` is not part of a record; was a long line wrapped, or other text added?")]
    StrayLine(String),
    #[error("{0} comes twice, so the first line of the next record is missing")]
    MergedRecords(&'static str),
    #[error("{what} has more than the limit of {limit} entries")]
    TooManyEntries { what: &'static str, limit: usize },
    #[error("it is from {}, and what came before from {}; give the output of one scheduler only", found.name(), earlier.name())]
    MixedSchedulers { found: Scheduler, earlier: Scheduler },
    #[error("there is nothing to read; give the scheduler's saved output with --from")]
    NoInput,
    #[error(
        "there is no job {0} in the input; check the id, and with --from that one of the files lists the jobs"
    )]
    NoSuchJob(String),
    #[error("there is no {noun} {name:.64}; the input has {}", if known.is_empty() { "none".to_owned() } else { some_of(known) })]
    NoSuchRoute { noun: &'static str, name: String, known: Vec<String> },
    #[error("Kubernetes has no partitions or queues; leave out --partition and --queue")]
    RouteWithKubernetes,
    #[error("name a {}; only under Slurm can gpufence find your waiting jobs by itself", .0.word_for_job())]
    OwnJobsWithoutSlurm(Scheduler),
    #[error("--gres is for Slurm; under this scheduler, name a job instead")]
    GresWithoutSlurm,
    #[error("-n, -R and -q are for LSF; under this scheduler, name a job instead")]
    SubmissionWithoutLsf,

    #[error(transparent)]
    Slurm(#[from] SlurmError),
    #[error(transparent)]
    Pbs(#[from] PbsError),
    #[error(transparent)]
    Lsf(#[from] LsfError),
    #[error(transparent)]
    Kubernetes(#[from] KubernetesError),
}

/// A problem in the output of `scontrol`, or in the argument of `--gres`.
#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("it is Slurm's JSON; give the plain output of `scontrol --details show node` and `job`")]
    JsonOutput,
    #[error("something else follows the jobs; save them last, or in a file of their own")]
    RecordAfterJobs,
    #[error("there is no node in the input; add the output of `scontrol --details show node`")]
    NoNodes,
    #[error("CPUTot is missing; give the output of `scontrol --details show node`, and not slurm.conf")]
    NoCpuCount,
    #[error("State is missing, so the record has been cut short; save the output again, whole")]
    NoNodeState,
    #[error(
        "GresUsed is missing, and AllocTRES does not tell which GPUs are in use; run scontrol with --details"
    )]
    NoGresUsed,
    #[error(
        "a heading of `scontrol show assoc_mgr` is missing or damaged here: expected {0}; save that output again, whole and without --oneliner"
    )]
    DamagedAccountsHeading(ExpectedHeading),
    #[error("the job has no JobState, so its record has been cut short; save the output again, whole")]
    NoJobState,
    #[error("{key}={value:.40} is not a number")]
    InvalidNumber { key: String, value: String },
    #[error("{key}={value:.40} is not a size")]
    InvalidSize { key: String, value: String },
    #[error("{0}")]
    InvalidHostList(Box<dyn std::error::Error + Send + Sync>),
    #[error("--gres {0:?} is not like gpu:h100:2; give NAME, NAME:COUNT or NAME:TYPE:COUNT, without spaces")]
    InvalidGres(String),
}

/// The line that should have come before some limits in the output of `scontrol show assoc_mgr`.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum ExpectedHeading {
    #[error("`Current Association Manager state` before the first record")]
    Output,
    #[error("a record to begin with `ClusterName=NAME Account=NAME UserName=NAME(ID)` or `QOS=NAME(ID)`")]
    Record,
    #[error("`Account Limits`, and an account's name before each account's limits")]
    Account,
    #[error("`User Limits`, and `NAME(ID)` before each user's limits")]
    User,
}

/// A problem in the output of `pbsnodes`, `qstat` or `qmgr`.
#[derive(Debug, thiserror::Error)]
pub enum PbsError {
    #[error("it is not JSON as PBS prints it")]
    InvalidJson,
    #[error("`{0:.40}` is not the heading of a vnode, job, queue or resource")]
    InvalidHeading(String),
    #[error("pbsnodes was run without -v; give the output of `pbsnodes -av -F json`")]
    MergedVnodes,
    #[error("there is no vnode in the input; give the output of `pbsnodes -av -F json`")]
    NoVnodes,
    #[error("something else follows the jobs; save them last, or in a file of their own")]
    ObjectAfterJobs,
    #[error("it has no state, so its record has been cut short; save the output again, whole")]
    NoVnodeState,
    #[error("it has no job_state, so its record has been cut short; save the output again, whole")]
    NoJobState,
    #[error("its select has more than the limit of {limit} kinds of chunk")]
    TooManyChunks { limit: usize },
    #[error("`{text:.40}` in its select is not a number of chunks")]
    InvalidChunkCount { text: String, cause: std::num::ParseIntError },
    #[error("{resource}={value:.40} is not a number or a size")]
    InvalidAmount { resource: String, value: String },
}

/// A problem in the output of LSF's commands, or in the job or request that the user named.
#[derive(Debug, thiserror::Error)]
pub enum LsfError {
    #[error("it is LSF's JSON; give the plain output of `bhosts -l` and `bjobs -UF`")]
    JsonOutput,
    #[error("it is one of LSF's short tables; give `bhosts -l`, `bjobs -UF`, `bqueues -l` and `lshosts -w`")]
    ShortForm,
    #[error(
        "there is no host in the input; add the output of `bhosts -l`, before any jobs or in a file of its own"
    )]
    NoHosts,
    #[error("the record of the host {0:.64} is incomplete; save the output of `bhosts -l` again, whole")]
    IncompleteHost(String),
    #[error("this row does not have a value for each column; was a long line wrapped or cut?")]
    UnevenRow,
    #[error("`{value:.40}` in the column {column:.40} is not a number")]
    InvalidNumber { column: String, value: String },
    #[error("its record is not as `bjobs -UF` prints it, or a job's name or command imitates part of it")]
    UnclearJob,
    #[error(
        "`{0:.64}` is not the id of an LSF job, such as 12 or 12[3]; for a pod, add --scheduler kubernetes"
    )]
    NotAJobId(String),
    #[error("there is no queue {0:.64}; `bqueues` lists the queues")]
    NoSuchQueue(String),
    #[error("{0}")]
    InvalidRequirement(RequirementError),
}

/// A problem in the output of `kubectl get` or `oc get`, or in finding the named pod there.
#[derive(Debug, thiserror::Error)]
pub enum KubernetesError {
    #[error("there is no node in the input; it should be that of `kubectl get nodes,pods -A -o json`")]
    NoNodes,
    #[error("there is no pod {0}; `kubectl get pods -A` lists the pods")]
    NoSuchPod(String),
    #[error("there is no pod {0} in the namespace that you can see; name another as NAMESPACE/NAME")]
    NoSuchPodInNamespace(String),
    #[error(
        "you may not list the cluster's nodes, so its GPUs cannot be counted; ask an administrator for the right to list nodes"
    )]
    NodesForbidden,
    #[error("this item has no name, so it is not an object of Kubernetes")]
    NotAnObject,
    #[error("several pods have that name; choose from {}", some_of(.0))]
    AmbiguousPod(Vec<String>),
    #[error("{0}")]
    InvalidPod(serde_json::Error),
    #[error("spec{pointer}: {cause}")]
    InvalidField { pointer: String, cause: serde_json::Error },
    #[error("`{text:.40}` is not a quantity of {resource:.80}")]
    InvalidQuantity { text: String, resource: String },
    #[error("the operators Gt and Lt of its node affinity need a number")]
    ComparisonWithoutNumber,
    #[error("`{0:.40}` is not an operator of node affinity")]
    UnknownOperator(String),
}

impl Error {
    /// Wraps this error with the number of the input line where it was found.
    pub(super) fn at_line(self, line: usize) -> Self {
        Self::AtLine { line, cause: Box::new(self) }
    }

    /// Wraps this error with the id of the job whose request could not be understood.
    pub(super) fn in_job(self, id: &str) -> Self {
        Self::InJob { id: id.to_owned(), cause: Box::new(self) }
    }
}

/// Returns serde's message without its line and column, which count from the record and not from the file.
fn without_position(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().to_owned()
}
