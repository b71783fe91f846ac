//! The root service that job hooks call. All that it knows is in the ledger, so it can be killed at any time.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use engine::Refusal;
use engine::ledger::Entry;
use engine::node::Caller::Daemon;
use kernel::fence::{Hierarchy, denial};
use kernel::lock::FileLock;
use kernel::process::Process;
use rustix::net::sockopt::socket_peercred;

use super::audit::audit;
use super::claim::{Caller, Claim};
use super::cluster::{Cluster, ReadMethods};
use super::commands::Commands;
use super::daemons::{self, Lineage};
use super::protocol::{self, Refused, Request, SOCKET};
use super::{INTERNAL_ERROR, lacks_a_first_process, take_service_lock};
use crate::ffi;
use crate::machine::Machine;

/// The pause between two rounds. A round is the service's regular look at the node and its jobs.
const ROUND_INTERVAL: Duration = Duration::from_secs(30);
/// How long a round may wait in all, after it has discovered the node.
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);
/// How long one call may wait in all, besides the time that it waits for `bjobs` to catch up.
const CALL_TIMEOUT: Duration = Duration::from_secs(50);
/// How long a caller gets to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a login is kept waiting for LSF.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(7);
/// What a caller is told if LSF has not started it.
const ONLY_HOOKS: &str = "only a hook that LSF has started may ask the service for a job's units";
/// What a caller is told if `MAX_CALLS` are being served.
const BUSY: &str = "the service is busy with too many other jobs that are starting";
/// What a caller is told if its line is no [`Request`].
const UNKNOWN_REQUEST: &str =
    "the service does not understand the request; after an upgrade, restart gpufence-lsf";
/// How many calls are served at once.
const MAX_CALLS: usize = 256;

/// The running service.
pub struct Service {
    listener: UnixListener,
    /// Keeps a second service from starting.
    _lock: FileLock,
    cluster: Mutex<Option<KnownCluster>>,
    read_methods: ReadMethods,
    /// How many calls are being served now.
    calls: AtomicUsize,
}

/// The LSF installation that the service has found, with the daemon and the value of `lsf.user` that it was found by.
struct KnownCluster {
    daemon: Process,
    user: Option<String>,
    cluster: Arc<Cluster>,
}

impl Service {
    /// Discovers the node, puts LSF's running daemons into the denial and opens the socket, but answers no call yet. It
    /// fails if another service is running, or if the denial or the socket cannot be made.
    pub fn start(read_methods: ReadMethods) -> Result<Self, Refusal> {
        denial::step_outside()?;
        let machine = Machine::with_site_config(Daemon);
        let lock = take_service_lock(
            &machine.engine,
            "the service is running already; see `systemctl status gpufence-lsf`",
        )?;
        daemons::deny_all(&machine.engine, &machine.node().renew_snapshot())?;
        let listener =
            listen().map_err(|error| Refusal::blaming_node(format!("cannot listen on {SOCKET}: {error}")))?;
        Ok(Self {
            listener,
            _lock: lock,
            cluster: Mutex::default(),
            read_methods,
            calls: AtomicUsize::new(0),
        })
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
                    protocol::answer(&stream, Err(Refused::NotNow(ONLY_HOOKS.into())));
                    continue;
                };
                if self.calls.load(SeqCst) >= MAX_CALLS {
                    protocol::answer(&stream, Err(Refused::NotNow(BUSY.into())));
                    continue;
                }
                self.calls.fetch_add(1, SeqCst);
                let call = move || {
                    let once = Once::new();
                    let reply = |outcome| once.call_once(|| protocol::answer(&stream, outcome));
                    reply(catching_panics(|| match &lineage {
                        Some(lineage) => self.handle_call(&stream, &caller, lineage, &|| reply(Ok(()))),
                        None => self.handle_login(&stream, &caller),
                    }));
                    self.calls.fetch_sub(1, SeqCst);
                };
                if std::thread::Builder::new().spawn_scoped(scope, call).is_err() {
                    self.calls.fetch_sub(1, SeqCst);
                }
            }
        });
    }

    /// Reads a hook's request from `stream`, and admits the job or the task that it is about. It first denies the daemon
    /// that started the caller, if that is new. On a host that has never had a GPU it succeeds at once. `go_ahead` lets the hook
    /// go on before this returns.
    fn handle_call(
        &self,
        stream: &UnixStream,
        caller: &Caller,
        lineage: &Lineage,
        go_ahead: &dyn Fn(),
    ) -> Result<(), Refused> {
        let machine = Machine::with_site_config(Daemon);
        let lag = machine.config.lsf.lag();
        let machine = machine.within(CALL_TIMEOUT + lag);
        if !machine.engine.snapshot_path().exists()
            && machine.node().for_new_job().map_err(Refusal::from)?.is_empty()
        {
            return Ok(());
        }
        let hierarchy = Hierarchy::find().map_err(Refusal::from)?;
        lineage.deny(&hierarchy, &machine).inspect_err(|error| log::error!("{error}"))?;
        let request = read_request(stream)?;

        let cluster = self.cluster(lineage.daemon(), &machine)?;
        let claim = Claim::new(request, caller, lineage, &hierarchy, &cluster, &machine)?;
        claim.grant(&hierarchy, go_ahead).inspect_err(|refused| {
            log::warn!("job {} or a task of it has not got its units: {refused}", claim.id)
        })
    }

    /// Reads the request of root's `caller`, which LSF has not started, and admits that process to the newest of a user's
    /// jobs that has units on this host. It succeeds without moving it if there is none.
    fn handle_login(&self, stream: &UnixStream, caller: &Caller) -> Result<(), Refused> {
        let Request::Login(user) = read_request(stream)? else {
            return Err(Refused::NotNow(ONLY_HOOKS.into()));
        };
        let Some(sbatchd) = daemons::sbatchd() else { return Ok(()) };
        let machine = Machine::with_site_config(Daemon).within(LOGIN_TIMEOUT);
        let (hierarchy, cluster) =
            (Hierarchy::find().map_err(Refusal::from)?, self.cluster(&sbatchd, &machine)?);
        let mut ids = cluster.commands.jobs_here(user, &machine.engine).map_err(Refusal::from)?;
        ids.sort_unstable();
        let caller = Caller { process: caller.process.clone(), user };
        for id in ids.into_iter().rev() {
            let claim = Claim::for_login(id, &caller, &hierarchy, &cluster, &machine)?;
            claim
                .grant(&hierarchy, &|| ())
                .unwrap_or_else(|refused| log::warn!("a login cannot join job {id}: {refused}"));
            if !hierarchy.cgroup_of(caller.process.pid).is_ok_and(|now| now == claim.current) {
                break;
            }
        }
        Ok(())
    }

    /// Returns the installation that `daemon` runs from. The last one is kept while the daemon that it was found by is
    /// running and `lsf.user` is the same.
    fn cluster(&self, daemon: &Process, machine: &Machine) -> Result<Arc<Cluster>, Refusal> {
        let (mut known, config) = (ffi::lock(&self.cluster), &machine.config.lsf);
        if let Some(known) = known.as_ref().filter(|known| known.user == config.user && known.daemon.exists())
        {
            return Ok(known.cluster.clone());
        }
        let cluster = Arc::new(Cluster::new(Commands::beside(daemon, config)?, self.read_methods));
        *known = Some(KnownCluster {
            daemon: daemon.clone(),
            user: config.user.clone(),
            cluster: cluster.clone(),
        });
        Ok(cluster)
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
        let node = if turn == 0 { machine.node().for_new_job()? } else { machine.node().renew_snapshot() };
        let engine = &machine.engine.within(ROUND_TIMEOUT);
        daemons::deny_all(engine, &node)?;
        engine.reconcile()?;
        let entries = engine.ledger().entries();
        let holders: Vec<_> = entries.readable.into_iter().filter(Entry::holds_units).collect();
        if let Some(sbatchd) = daemons::sbatchd() {
            // To spare mbatchd, LSF is asked only about unfenced jobs, those that may be over, and one other in turn.
            let is_due = |&(index, holder): &(usize, &Entry)| {
                holder.is_unfenced || lacks_a_first_process(&holder.job) || index == turn % holders.len()
            };
            let due = holders.iter().enumerate().filter(is_due).map(|(_, holder)| holder);
            audit(due, &*self.cluster(&sbatchd, &machine)?, engine);
        }
        Ok(node.problems().into_iter().chain(entries.damaged.iter().map(ToString::to_string)).collect())
    }
}

/// Reads the one line that a caller sends.
fn read_request(stream: &UnixStream) -> Result<Request, Refusal> {
    let line = stream.set_read_timeout(Some(REQUEST_TIMEOUT)).and_then(|()| protocol::read_line(stream));
    let line =
        line.map_err(|error| Refusal::blaming_job(format!("the service cannot read the request: {error}")))?;
    line.parse().map_err(|()| Refusal::blaming_job(UNKNOWN_REQUEST))
}

/// Opens the socket in place of any old one, so that all users can connect.
fn listen() -> io::Result<UnixListener> {
    let _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Runs `body`, and turns a panic into a refusal so that the service goes on.
fn catching_panics<T, E: From<Refusal>>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    ffi::guarded(Err(Refusal::blaming_node(INTERNAL_ERROR).into()), body)
}

/// Returns who has connected to `stream`, and its LSF ancestors. It is `None` unless that process still exists with the
/// user that connected, and either descends from one of root's LSF daemons or is root's.
fn identify(stream: &UnixStream) -> Option<(Caller, Option<Lineage>)> {
    let peer = socket_peercred(stream).ok()?;
    let process = Process::of(peer.pid.as_raw_nonzero().get().try_into().ok()?)?;
    // The process that connected may have ended, and left its id to another user's hook.
    let [_, effective, ..] = process.user_ids()?;
    let lineage = Lineage::of(&process);
    (effective == peer.uid.as_raw() && (lineage.is_some() || effective == 0))
        .then_some((Caller { process, user: effective }, lineage))
}
