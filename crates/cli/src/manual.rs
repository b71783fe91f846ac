//! Generates the manual pages and shell completions, for `make install`.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap_complete::{Generator, Shell};

/// Writes the manual pages for `command`, and its completions for bash, zsh and fish, below `share`, which is
/// a folder such as `/usr/share`.
pub fn write(command: clap::Command, share: &Path) -> Result<ExitCode> {
    // Rebuild the command without its hidden subcommands, because the generators would list those too.
    let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let mut command = clap::Command::new("gpufence")
        .version(env!("CARGO_PKG_VERSION"))
        .about(command.get_about().cloned().unwrap_or_default())
        .after_help(command.get_after_help().cloned().unwrap_or_default())
        .args(command.get_arguments().cloned())
        .subcommands(shown);
    fs::create_dir_all(share.join("man/man1"))?;
    clap_mangen::generate_to(command.clone(), share.join("man/man1"))?;
    for (shell, folder) in [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Zsh, "zsh/site-functions"),
        (Shell::Fish, "fish/vendor_completions.d"),
    ] {
        fs::create_dir_all(share.join(folder))?;
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "gpufence", &mut script);
        fs::write(share.join(folder).join(shell.file_name("gpufence").trim_end_matches(".bash")), script)?;
    }
    Ok(ExitCode::SUCCESS)
}
