//! Lets the monitor sleep until something happens, so that it sees a job's start and end at once and costs nothing between.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use engine::Engine;
use engine::usage::SAMPLE_REQUEST;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// How long the monitor sleeps at most if the kernel does not tell it of changes.
const BLIND_SLEEP: Duration = Duration::from_secs(1);
/// How long the monitor stays out of the way after a change. A launch that has made it is over by then, and so never
/// competes with the monitor for a processor.
const PAUSE_AFTER_A_CHANGE: Duration = Duration::from_millis(20);

/// What has woken the monitor, apart from a change of the ledger or of the drains, which it always looks for.
#[derive(Clone, Copy, Default)]
pub struct Reasons {
    /// Somebody waits for the records to be brought up to date.
    pub is_sample_requested: bool,
    pub has_process_ended: bool,
}

/// Watches the folders of the ledger, of the drains and of requests for a sample.
pub struct Wakeup {
    /// It is `None` if the kernel has given no inotify instance.
    inotify: Option<OwnedFd>,
    folders: [(PathBuf, WatchFlags); 3],
    request: PathBuf,
    is_watching: bool,
}

impl Wakeup {
    /// Begins to watch. It never fails, since the monitor can do without.
    pub fn new(engine: &Engine) -> Self {
        let replaced = WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let mut wakeup = Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            folders: [
                (engine.ledger().folder(), replaced),
                (engine.folders().lasting.clone(), replaced),
                (engine.monitor_folder(), WatchFlags::CREATE),
            ],
            request: engine.monitor_folder().join(SAMPLE_REQUEST),
            is_watching: false,
        };
        wakeup.renew_watches();
        wakeup
    }

    /// Watches the folders again, after making any that somebody has deleted.
    pub fn renew_watches(&mut self) {
        let watch = |inotify, (folder, flags): &(PathBuf, WatchFlags)| {
            kernel::files::make_folder(folder).is_ok() && inotify::add_watch(inotify, folder, *flags).is_ok()
        };
        let watched = self
            .inotify
            .iter()
            .flat_map(|inotify| self.folders.iter().filter(move |folder| watch(inotify, folder)));
        self.is_watching = watched.count() == self.folders.len();
    }

    /// Sleeps until a watched folder changes, one of `exit_signals` becomes readable, or `timeout` has passed.
    pub fn wait<'a>(&self, exit_signals: impl Iterator<Item = &'a OwnedFd>, timeout: Duration) -> Reasons {
        let timeout = if self.is_watching { timeout } else { timeout.min(BLIND_SLEEP) };
        let mut descriptors: Vec<_> = exit_signals.map(|signal| PollFd::new(signal, PollFlags::IN)).collect();
        let processes = descriptors.len();
        descriptors.extend(self.inotify.iter().map(|inotify| PollFd::new(inotify, PollFlags::IN)));
        match poll(&mut descriptors, timeout.try_into().ok().as_ref()) {
            Ok(0) => {}
            // Somebody is waiting for the sample.
            Ok(_) if self.request.exists() => {}
            Ok(_) => std::thread::sleep(PAUSE_AFTER_A_CHANGE),
            Err(_) => std::thread::sleep(timeout.min(BLIND_SLEEP)),
        }
        if let Some(inotify) = &self.inotify {
            // What the events say does not matter, since the folders themselves are looked at.
            let mut events = [MaybeUninit::<u8>::uninit(); 4096];
            while rustix::io::read(inotify, &mut events).is_ok() {}
        }
        Reasons {
            // A request that is made from now on makes the file anew, and so gets a sample of its own.
            is_sample_requested: std::fs::remove_file(&self.request).is_ok(),
            has_process_ended: descriptors[..processes].iter().any(|signal| !signal.revents().is_empty()),
        }
    }
}
