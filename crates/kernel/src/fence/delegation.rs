//! Keeps systemd from moving a daemon and its jobs out of their cgroups.
//!
//! On cgroup v1, `systemctl daemon-reload` moves all processes of a unit back to the unit's own cgroup in
//! each hierarchy, unless the unit has `Delegate=`. That would lift the denial and every job's fence.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::membership;
use crate::{command, files};

/// systemd's folder for settings that last until the next boot. It exists only where systemd runs.
const RUNTIME_UNITS: &str = "/run/systemd/system";
/// How long systemd gets to say whether a unit is delegated.
pub const SYSTEMCTL_TIMEOUT: Duration = Duration::from_secs(3);

/// Gives the systemd unit of the process `daemon` a drop-in with `Delegate=`, and logs that or the failure to write it.
/// It does nothing unless devices are on cgroup v1, or if the drop-in exists, or if systemd says within `timeout` that
/// the unit is delegated.
///
/// No reload is started here: the reload that would lift the fences reads the drop-in first.
pub fn ensure(daemon: u32, timeout: Duration) {
    let Some((unit, section)) = unit_of(daemon).filter(|_| Path::new(RUNTIME_UNITS).is_dir()) else { return };
    let drop_in = Path::new(RUNTIME_UNITS).join(format!("{unit}.d/gpufence-delegate.conf"));
    if drop_in.exists() || is_delegated(&unit, timeout) {
        return;
    }
    match write_drop_in(&drop_in, section) {
        Ok(()) => log::warn!(
            "{unit} lacks Delegate=, so a reload of systemd would remove its jobs' fences; wrote {} to add it",
            drop_in.display()
        ),
        Err(error) => {
            let _ = fs::remove_file(&drop_in);
            log::error!(
                "cannot write {}: {error}; add Delegate=devices to {unit}, or a reload of systemd will remove its jobs' \
                 fences",
                drop_in.display()
            )
        }
    }
}

/// Returns the name of a process's systemd unit and the section of that unit's file. It is `None` if the devices
/// controller is not on cgroup v1, or if the process is in no service or scope.
fn unit_of(pid: u32) -> Option<(String, &'static str)> {
    membership(pid, "devices")?;
    unit_in(membership(pid, "name=systemd")?)
}

/// Returns the outermost service or scope on a path in systemd's hierarchy, and the section of its file. It is `None`
/// for `init.scope` and for a path in neither kind of unit.
fn unit_in(cgroup: PathBuf) -> Option<(String, &'static str)> {
    let unit = cgroup
        .iter()
        .filter_map(|name| name.to_str())
        .find(|name| *name != "/" && !name.ends_with(".slice"))?;
    // systemd puts `_` before a name that could be mistaken for one of the kernel's files.
    let unit = unit.strip_prefix('_').unwrap_or(unit);
    let section = match unit.rsplit_once('.')? {
        (_, "service") => "Service",
        (name, "scope") if name != "init" => "Scope",
        _ => return None,
    };
    Some((unit.to_owned(), section))
}

/// Runs `systemctl` to ask whether `unit` has `Delegate=`. It is false if that fails or gives no answer within
/// `timeout`.
fn is_delegated(unit: &str, timeout: Duration) -> bool {
    let mut systemctl = Command::new("/bin/systemctl");
    systemctl.env_clear().args(["show", "--property=Delegate", "--", unit]);
    let shown = command::output(&mut systemctl, timeout, 1 << 20);
    shown.is_ok_and(|output| output.stdout.starts_with(b"Delegate=yes"))
}

/// Writes the drop-in that sets `Delegate=` in the given section of a unit, in place of any file at that path. Its
/// folder is made if it is missing.
fn write_drop_in(drop_in: &Path, section: &str) -> io::Result<()> {
    let mut file = files::create_with(File::options().write(true).create(true).truncate(true), drop_in)?;
    write!(
        file,
        "# Written by gpufence, whose fences a reload would otherwise lift.\n[{section}]\nDelegate=devices\n"
    )
}

#[cfg(test)]
mod tests {
    use super::unit_in;

    #[test]
    fn the_unit_is_the_first_name_that_is_no_slice() {
        let unit = |path: &str| unit_in(path.into()).map(|(name, section)| format!("{name} {section}"));
        assert_eq!(unit("/system.slice/lsfd-sbd.service/below").unwrap(), "lsfd-sbd.service Service");
        assert_eq!(unit("/user.slice/user-0.slice/session-4.scope").unwrap(), "session-4.scope Scope");
        assert_eq!([unit("/"), unit("/init.scope"), unit("/docker/4f2a")], [None, None, None]);
    }
}
