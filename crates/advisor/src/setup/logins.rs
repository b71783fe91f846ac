//! The scripts that close a node's GPUs to logins, and that undo it.

use std::path::Path;

use engine::logins::SERVICES;
use kernel::files::{self, ReadError};

use super::pam::{self, SSHD_RULES};
use super::patch::Patch;
use crate::text::words::{quoted, quoted_path};

/// The command that each scheduler's set-up ends with, on each node that has GPUs.
pub const COMMAND: &str = "gpufence config logins | sh";
/// The command that undoes [`COMMAND`].
pub const REMOVAL_COMMAND: &str = "gpufence config logins --remove | sh";
/// The service that keeps the GPUs closed.
pub const SERVICE: &str = "gpufence-logins.service";

/// The folder, under the prefix, with the drop-in and the shell's file.
const FILES: &str = "lib/gpufence/logins";
/// The line by which Debian's bash reads the shell's file even when it runs a command for ssh.
const BASHRC_LINE: &str = "[ ! -r /etc/profile.d/gpufence.sh ] || . /etc/profile.d/gpufence.sh";

/// The start of both scripts, which takes out the lines that an earlier run has added to the site's files.
const PREAMBLE: &str = r#"set -e
# Take out the lines that an earlier set-up has added.
for file in /etc/pam.d/sshd /etc/bash.bashrc; do
    [ ! -e $file ] || sed -i --follow-symlinks '\|/bin/gpufence adopt$|d; \|profile\.d/gpufence\.sh$|d' $file
done"#;

/// Returns the script that closes the GPUs to all that users run outside a job, from now and from each boot on, and that
/// gives a login the variables of its job. With `adopts`, it also has PAM put a login into its user's job.
pub fn set_up(prefix: &Path, more_services: &[String], adopts: bool) -> String {
    let (files, command) = (quoted_path(&prefix.join(FILES)), prefix.join("bin/gpufence"));
    let adoption = match adopts {
        true => adoption(&command),
        false => {
            "# Under Slurm, use Slurm's own pam_slurm_adopt to put a login into its user's job.".to_owned()
        }
    };
    let units = unit_names(more_services);
    format!(
        r#"#!/bin/sh
# Run this as root on each node that has GPUs. It closes the GPUs to logins, users' own services, cron and at.
# Afterwards, MPI that starts over ssh gets GPUs only if its logins join the job. docs/logins.md says how they do.
{PREAMBLE}

{adoption}

# A login's shell gets the variables of its job. Debian's bash reads only bash.bashrc when it runs a command for ssh.
ln -sf {files}/gpufence.sh /etc/profile.d/gpufence.sh
[ ! -e /etc/bash.bashrc ] || sed -i --follow-symlinks '1i {BASHRC_LINE}' /etc/bash.bashrc

# Each of these services closes the GPUs before it starts. None is restarted now.
for unit in {units}; do
    mkdir -p "/etc/systemd/system/$unit.service.d"
    ln -sf {files}/close-first.conf "/etc/systemd/system/$unit.service.d/gpufence.conf"
done
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl enable --now {SERVICE}
fi
"#
    )
}

/// Returns the commands that add the line for `command` to sshd's PAM rules, or that say why this host must not have it.
fn adoption(command: &Path) -> String {
    if let Some(file) = pam::obstacle_to_our_line(SSHD_RULES.as_ref()) {
        let message = format!(
            "Logins will join no job, because user_readenv in {} would let a user run code as root in that step. Remove the option, and run this again.",
            file.display()
        );
        return format!("echo {} >&2", quoted(&message));
    }
    let line = format!(
        "session optional pam_exec.so quiet type=open_session /usr/bin/timeout -s KILL 10 {} adopt",
        command.display()
    );
    format!(
        r#"# This line puts a login into its user's job. If that fails, the login goes on without GPUs. The line goes last, or
# else before the rule that reads the user's own variables, since pam_exec would pass those to a program run as root.
line={}
if [ -e {SSHD_RULES} ]; then
    # Backslashes can continue a rule over several lines, so this finds the first line of that rule.
    place=$(awk '!continued {{ first = NR }} {{ continued = /\\$/ }} /^[^#]*user_readenv=[^0]/ {{ print first "i"; exit }}' {SSHD_RULES})
    sed -i --follow-symlinks "${{place:-\$a}} $line" {SSHD_RULES}
fi"#,
        quoted(&line)
    )
}

/// Returns the script that undoes [`set_up`], and opens the GPUs at once.
pub fn removal(prefix: &Path, more_services: &[String]) -> String {
    let (command, units) = (quoted_path(&prefix.join("bin/gpufence")), unit_names(more_services));
    format!(
        r#"#!/bin/sh
# Run this as root. It undoes `gpufence config logins`, so that any login can open every GPU of the node again.
{PREAMBLE}
rm -f /etc/profile.d/gpufence.sh
for unit in {units}; do
    rm -f "/etc/systemd/system/$unit.service.d/gpufence.conf"
done
if [ -d /run/systemd/system ]; then
    systemctl disable --now {SERVICE}
    systemctl daemon-reload
fi
{command} logins --open
"#
    )
}

/// Adds to `patch` what [`set_up`] does to files for a Slurm node, as far as that is not done yet.
pub(super) fn add_to_patch(
    patch: &mut Patch,
    prefix: &Path,
    more_services: &[String],
) -> Result<(), ReadError> {
    let read = |path: &Path| {
        files::read_bytes(path, files::MAX_FILE_BYTES)
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    let ours = |name: &str| {
        let path = prefix.join(FILES).join(name);
        read(&path).map_err(|cause| ReadError { path, cause })
    };
    let drop_in = ours("close-first.conf")?;
    for unit in units(more_services) {
        patch.create(format!("/etc/systemd/system/{unit}.service.d/gpufence.conf").as_ref(), &drop_in);
    }
    patch.create("/etc/profile.d/gpufence.sh".as_ref(), &ours("gpufence.sh")?);
    let bashrc = Path::new("/etc/bash.bashrc");
    if read(bashrc).is_ok_and(|text| !text.contains(BASHRC_LINE)) {
        patch.prepend(bashrc, BASHRC_LINE);
    }
    Ok(())
}

/// Lists the services and their templates. Only sshd runs in both ways.
fn units(more_services: &[String]) -> impl Iterator<Item = String> {
    let ours = SERVICES.iter().flat_map(|name| match *name {
        "ssh" | "sshd" => vec![name.to_string(), format!("{name}@")],
        "getty" | "serial-getty" => vec![format!("{name}@")],
        _ => vec![name.to_string()],
    });
    ours.chain(more_services.iter().map(|name| name.trim().trim_end_matches(".service").to_owned()))
}

/// Lists the [`units`] as words for the shell.
fn unit_names(more_services: &[String]) -> String {
    Vec::from_iter(units(more_services).map(|name| quoted(&name))).join(" ")
}
