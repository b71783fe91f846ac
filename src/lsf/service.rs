//! The root service that job hooks call. All that it knows is in the ledger, so it can be killed at any time.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::net::sockopt::socket_peercred;

use super::Outcome;
use super::audit::audit;
use super::bjobs::Bjobs;
use super::daemons::{self, Lineage};
use super::granting::{Caller, Claim};
use super::protocol::{self, SOCKET};
use crate::fence::{Hierarchy, denial};
use crate::ffi;
use crate::ledger::{self, release};
use crate::node::{self, Node};
use crate::os::process::{Pinned, Process};
use crate::os::stored;

const LOCK: &str = "/run/gpufence/lsf.lock";
const ROUND: Duration = Duration::from_secs(30);
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);
const MAX_CALLS: usize = 256;

pub struct Service {
    listener: UnixListener,
    _lock: File,
    /// With the sbatchd that it was found from.
    bjobs: Mutex<Option<(Process, Bjobs)>>,
    calls: AtomicUsize,
}

impl Service {
    /// Returns once the denial is in place and calls can be made.
    pub fn start() -> Outcome<Self> {
        denial::step_outside()?;
        stored::make_run_folder()?;
        let lock = File::options().append(true).create(true).mode(0o600).open(LOCK)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive)
            .map_err(|_| "the service is running already")?;
        daemons::deny_all(&Node::for_daemon().renew_snapshot_and_record_damage())?;
        let listen = || {
            let _ = fs::remove_file(SOCKET);
            let listener = UnixListener::bind(SOCKET)?;
            fs::set_permissions(SOCKET, Permissions::from_mode(0o666)).map(|()| listener)
        };
        let listener = listen().map_err(|error: io::Error| format!("cannot listen on {SOCKET}: {error}"))?;
        Ok(Self { listener, _lock: lock, bjobs: Mutex::default(), calls: AtomicUsize::new(0) })
    }

    pub fn serve(&self) {
        log::info!("listening on {SOCKET}");
        std::thread::scope(|scope| {
            scope.spawn(|| self.make_rounds());
            for stream in self.listener.incoming() {
                let Ok(stream) = stream.inspect_err(|_| std::thread::sleep(Duration::from_millis(100)))
                else {
                    continue;
                };
                // Before anything is read or a thread is spent, since any user can connect.
                let Some((caller, lineage)) = identify(&stream) else {
                    protocol::answer(&stream, Err("only a hook that LSF has started may call".to_owned()));
                    continue;
                };
                if self.calls.load(SeqCst) >= MAX_CALLS {
                    protocol::answer(&stream, Err("the service is busy".to_owned()));
                    continue;
                }
                self.calls.fetch_add(1, SeqCst);
                let call = move || {
                    let outcome = ffi::guarded(Err("internal error".into()), || {
                        self.handle(&stream, &caller, &lineage)
                    });
                    protocol::answer(&stream, outcome.map_err(|error| error.to_string()));
                    self.calls.fetch_sub(1, SeqCst);
                };
                if std::thread::Builder::new().spawn_scoped(scope, call).is_err() {
                    self.calls.fetch_sub(1, SeqCst);
                }
            }
        });
    }

    fn handle(&self, stream: &UnixStream, caller: &Caller, lineage: &Lineage) -> Outcome<()> {
        let node = Node::for_daemon();
        if !node::has_snapshot() && node.for_launch()?.is_empty() {
            return Ok(());
        }
        let hierarchy = Hierarchy::find()?;
        lineage.deny(&hierarchy, &node).inspect_err(|error| log::error!("{error}"))?;
        let (starter, sbatchd) =
            lineage.starter().ok_or("only a job that is about to start can be given units")?;
        // The pin is of the starter only if the caller still descends from it afterwards.
        let is_still_above = |_: &Pinned| {
            Process::of(caller.pid).is_some_and(|now| now.ancestors().any(|above| above.pid == starter.pid))
        };
        let starter = &starter.pin().filter(is_still_above).ok_or("the job's first process has ended")?;
        stream.set_read_timeout(Some(REQUEST_PATIENCE))?;
        let id = protocol::read_line(stream)?.parse().map_err(|()| "that is no job id")?;
        let settled = Claim::new(id, starter, caller, &hierarchy)
            .and_then(|claim| claim.settle(&node, &self.bjobs(sbatchd, &node)?));
        settled.inspect_err(|error| log::warn!("job {id} cannot start: {error}"))
    }

    fn bjobs(&self, sbatchd: &Process, node: &Node) -> Outcome<Bjobs> {
        let mut known = ffi::lock(&self.bjobs);
        match &*known {
            Some((from, bjobs)) if from == sbatchd => Ok(bjobs.clone()),
            _ => Ok(known.insert((sbatchd.clone(), Bjobs::beside(sbatchd, &node.config.lsf)?)).1.clone()),
        }
    }

    fn make_rounds(&self) {
        let mut logged = Vec::new();
        for turn in 0.. {
            let round = ffi::guarded(Err("internal error".into()), || self.round(turn));
            let problems = round.unwrap_or_else(|error| vec![error.to_string()]);
            problems.iter().filter(|problem| !logged.contains(*problem)).for_each(|new| log::error!("{new}"));
            logged = problems;
            std::thread::sleep(ROUND);
        }
    }

    /// Gives the node's problems.
    fn round(&self, turn: usize) -> Outcome<Vec<String>> {
        let node = Node::for_daemon();
        let inventory = if turn == 0 { node.for_launch()? } else { node.renew_snapshot_and_record_damage() };
        daemons::deny_all(&inventory)?;
        release::sweep()?;
        // To spare mbatchd: the jobs without a fence, those that seem to be over, and one other in turn.
        let holders: Vec<_> = ledger::entries().flatten().filter(ledger::Entry::holds_units).collect();
        if let Some(sbatchd) = daemons::sbatchd() {
            let bjobs = self.bjobs(&sbatchd, &node)?;
            for (index, holder) in holders.iter().enumerate() {
                if holder.is_unfenced || holder.job.has_lost_its_witness() || index == turn % holders.len() {
                    audit(holder, &bjobs);
                }
            }
        }
        Ok(inventory.problems())
    }
}

fn identify(stream: &UnixStream) -> Option<(Caller, Lineage)> {
    let peer = socket_peercred(stream).ok()?;
    let process = Process::of(peer.pid.as_raw_nonzero().get().try_into().ok()?)?;
    // The process that connected may have ended, and left its id to another user's hook.
    let [_, effective, ..] = process.user_ids()?;
    (effective == peer.uid.as_raw())
        .then_some((Caller { pid: process.pid, user: effective }, Lineage::of(&process)?))
}
