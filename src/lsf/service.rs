//! The root service that job hooks call. All that it knows is in the ledger, so it can be killed at any time.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use engine::Refusal;
use engine::ledger::Entry;
use engine::node::Caller::Daemon;
use kernel::fence::{Hierarchy, denial};
use kernel::lock::FileLock;
use kernel::process::{Pinned, Process};
use rustix::net::sockopt::socket_peercred;

use super::audit::audit;
use super::bjobs::Bjobs;
use super::daemons::{self, Lineage};
use super::granting::{Caller, Claim};
use super::has_lost_its_first_process;
use super::protocol::{self, SOCKET};
use crate::ffi;
use crate::machine::Machine;

/// The pause between two rounds. A round is the service's regular look at the node and its jobs.
const ROUND_INTERVAL: Duration = Duration::from_secs(30);
/// How long a round may wait in all, after it has discovered the node.
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);
/// How long one call may wait in all. Its hook gives up after 60 s.
const CALL_TIMEOUT: Duration = Duration::from_secs(55);
/// How long a caller gets to send its job's id.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How many calls are served at once.
const MAX_CALLS: usize = 256;

/// The running service.
pub struct Service {
    listener: UnixListener,
    /// Keeps a second service from starting.
    _lock: FileLock,
    /// LSF's `bjobs`, with the sbatchd through which it was found.
    bjobs: Mutex<Option<(Process, Bjobs)>>,
    /// How many calls are being served now.
    calls: AtomicUsize,
}

impl Service {
    /// Discovers the node, puts LSF's running daemons into the denial and opens the socket, but answers no call yet. It
    /// fails if another service is running, or if the denial or the socket cannot be made.
    pub fn start() -> Result<Self, Refusal> {
        denial::step_outside()?;
        let machine = Machine::with_site_config(Daemon);
        let lock = match FileLock::exclusive(&machine.engine.folders().run.join("lsf.lock"), Duration::ZERO) {
            Err(error) if error.is_timeout() => {
                return Err(Refusal::blaming_node("the service is running already"));
            }
            lock => lock?,
        };
        daemons::deny_all(&machine.engine, &machine.node().renew_snapshot_and_record_damage())?;
        let listener =
            listen().map_err(|error| Refusal::blaming_node(format!("cannot listen on {SOCKET}: {error}")))?;
        Ok(Self { listener, _lock: lock, bjobs: Mutex::default(), calls: AtomicUsize::new(0) })
    }

    /// Answers each call in a thread of its own and makes rounds in another, until the process is killed. A caller is
    /// refused at once if LSF has not started it, or if `MAX_CALLS` are being served.
    pub fn serve(&self) {
        log::info!("listening on {SOCKET}");
        std::thread::scope(|scope| {
            scope.spawn(|| self.make_rounds());
            for stream in self.listener.incoming() {
                let Ok(stream) = stream.inspect_err(|_| std::thread::sleep(Duration::from_millis(100)))
                else {
                    continue;
                };
                // Any user can connect, so the caller is checked before anything is read or a thread is spent.
                let Some((caller, lineage)) = identify(&stream) else {
                    protocol::answer(&stream, Err("only a hook that LSF has started may call"));
                    continue;
                };
                if self.calls.load(SeqCst) >= MAX_CALLS {
                    protocol::answer(&stream, Err("the service is busy"));
                    continue;
                }
                self.calls.fetch_add(1, SeqCst);
                let call = move || {
                    protocol::answer(
                        &stream,
                        catching_panics(|| self.handle_call(&stream, &caller, &lineage)),
                    );
                    self.calls.fetch_sub(1, SeqCst);
                };
                if std::thread::Builder::new().spawn_scoped(scope, call).is_err() {
                    self.calls.fetch_sub(1, SeqCst);
                }
            }
        });
    }

    /// Reads the id of a starting job from `stream`, and grants that job its units. It first denies the daemon that
    /// started the caller, if that is new, and then fails unless the caller is a hook of a job that is about to start.
    /// On a host that has never had a GPU it succeeds at once.
    fn handle_call(&self, stream: &UnixStream, caller: &Caller, lineage: &Lineage) -> Result<(), Refusal> {
        let machine = Machine::with_site_config(Daemon).within(CALL_TIMEOUT);
        if !machine.engine.snapshot_path().exists() && machine.node().for_new_job()?.is_empty() {
            return Ok(());
        }
        let hierarchy = Hierarchy::find()?;
        lineage.deny(&hierarchy, &machine).inspect_err(|error| log::error!("{error}"))?;
        let (starter, sbatchd) = lineage
            .starter_and_sbatchd()
            .ok_or_else(|| Refusal::blaming_job("only a job that is about to start can be given units"))?;
        let starter = &pin_starter(starter, caller)
            .ok_or_else(|| Refusal::blaming_job("the job's first process has ended"))?;
        let request =
            stream.set_read_timeout(Some(REQUEST_TIMEOUT)).and_then(|()| protocol::read_line(stream));
        let id = request
            .map_err(Refusal::blaming_job)?
            .parse()
            .map_err(|()| Refusal::blaming_job("that is no job id"))?;
        let granted = Claim::new(id, starter, caller, &hierarchy, &machine)
            .and_then(|claim| claim.grant(&hierarchy, &self.bjobs(sbatchd, &machine)?));
        granted.inspect_err(|error| log::warn!("job {id} cannot start: {error}"))
    }

    /// Returns the `bjobs` of the installation that `sbatchd` runs from. It is kept until another sbatchd is given, so
    /// a change of `lsf.user` does not apply before then.
    fn bjobs(&self, sbatchd: &Process, machine: &Machine) -> Result<Bjobs, Refusal> {
        let mut known = ffi::lock(&self.bjobs);
        if let Some((_, bjobs)) = known.as_ref().filter(|(found_through, _)| found_through == sbatchd) {
            return Ok(bjobs.clone());
        }
        let bjobs = Bjobs::beside(sbatchd, &machine.config.lsf)?;
        *known = Some((sbatchd.clone(), bjobs.clone()));
        Ok(bjobs)
    }

    /// Makes one round after another for ever, and logs each problem or failure that the round before did not have.
    fn make_rounds(&self) {
        let mut logged = Vec::new();
        for turn in 0.. {
            let problems =
                catching_panics(|| self.round(turn)).unwrap_or_else(|error| vec![error.to_string()]);
            problems.iter().filter(|problem| !logged.contains(*problem)).for_each(|new| log::error!("{new}"));
            logged = problems;
            std::thread::sleep(ROUND_INTERVAL);
        }
    }

    /// Discovers the node, denies new daemons, ends the jobs that are over and, if sbatchd runs, audits some of the
    /// others. Returns the node's problems and the damage to the ledger. A failure skips the later steps. `turn` counts
    /// the earlier rounds, and round 0 uses the snapshot if that is still true.
    fn round(&self, turn: usize) -> Result<Vec<String>, Refusal> {
        let machine = Machine::with_site_config(Daemon);
        // The first round follows the discovery at the start.
        let node = if turn == 0 {
            machine.node().for_new_job()?
        } else {
            machine.node().renew_snapshot_and_record_damage()
        };
        let engine = &machine.engine.within(ROUND_TIMEOUT);
        daemons::deny_all(engine, &node)?;
        engine.reconcile()?;
        let entries = engine.ledger().entries();
        let holders: Vec<_> = entries.readable.into_iter().filter(Entry::holds_units).collect();
        if let Some(sbatchd) = daemons::sbatchd() {
            let bjobs = self.bjobs(&sbatchd, &machine)?;
            // To spare mbatchd, LSF is asked only about unfenced jobs, those that seem to be over, and one other in turn.
            for (index, holder) in holders.iter().enumerate() {
                if holder.is_unfenced
                    || has_lost_its_first_process(&holder.job)
                    || index == turn % holders.len()
                {
                    audit(holder, &bjobs, engine);
                }
            }
        }
        Ok(node.problems().into_iter().chain(entries.damaged.iter().map(ToString::to_string)).collect())
    }
}

/// Opens the socket in place of any old one, so that all users can connect.
fn listen() -> io::Result<UnixListener> {
    let _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Runs `body`, and turns a panic into a refusal so that the service goes on.
fn catching_panics<T>(body: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    ffi::guarded(Err(Refusal::blaming_node("internal error")), body)
}

/// Returns who has connected to `stream`, and its LSF ancestors. It is `None` unless that process still exists with the
/// user that connected, and descends from one of root's LSF daemons.
fn identify(stream: &UnixStream) -> Option<(Caller, Lineage)> {
    let peer = socket_peercred(stream).ok()?;
    let process = Process::of(peer.pid.as_raw_nonzero().get().try_into().ok()?)?;
    // The process that connected may have ended, and left its id to another user's hook.
    let [_, effective, ..] = process.user_ids()?;
    (effective == peer.uid.as_raw())
        .then_some((Caller { pid: process.pid, user: effective }, Lineage::of(&process)?))
}

/// Takes hold of the starter. The handle is known to be of that very process only if `caller` still descends from
/// it afterwards, so it is `None` otherwise.
fn pin_starter(starter: &Process, caller: &Caller) -> Option<Pinned> {
    let pinned = starter.pin()?;
    Process::of(caller.pid)?.ancestors().any(|above| above.pid == starter.pid).then_some(pinned)
}
