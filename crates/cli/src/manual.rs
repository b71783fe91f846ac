//! Generates the manual pages and shell completions, for `make install`.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::{Generator, Shell};
use clap_mangen::Man;
use clap_mangen::roff::{Inline, Roff, bold, roman};

use crate::help::Page;

/// The commented config.toml of the packages, from which the page on the settings is made.
const SETTINGS: &str = include_str!("../../../packaging/config.toml");

/// Writes the manual pages for `command`, and its completions for bash, zsh and fish, below `share`, which is
/// a folder such as `/usr/share`.
pub fn write(command: Command, share: &Path) -> Result<ExitCode> {
    // Rebuild the command without its hidden subcommands, because the generators would list those too.
    let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let mut command = Command::new("gpufence")
        .version(env!("CARGO_PKG_VERSION"))
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments().cloned())
        .subcommand_required(true)
        .subcommands(shown);
    fs::create_dir_all(share.join("man/man1"))?;
    let mut without_help = command.clone().disable_help_subcommand(true);
    without_help.build();
    write_pages(&without_help, &share.join("man/man1"))?;
    fs::create_dir_all(share.join("man/man5"))?;
    fs::write(share.join("man/man5/gpufence.toml.5"), settings_page().render())?;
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

/// Writes the manual pages of `command`, which clap has built, and of all its subcommands into `folder`.
fn write_pages(command: &Command, folder: &Path) -> Result<()> {
    let words = command.get_bin_name().unwrap_or(command.get_name());
    let page = Page::of(words).with_context(|| format!("`{words}` has no page of help"))?;
    let (from_clap, mut text) = (Man::new(command.clone()), Vec::new());
    opening_sections(command, page).to_writer(&mut text)?;
    from_clap.render_options_section(&mut text)?;
    if command.has_subcommands() {
        from_clap.render_subcommands_section(&mut text)?;
    }
    closing_sections(page).to_writer(&mut text)?;
    fs::write(folder.join(from_clap.get_filename()), text)?;
    command.get_subcommands().try_for_each(|subcommand| write_pages(subcommand, folder))
}

/// Begins a manual page with its title, and with the line by which `apropos` finds it.
fn begin_page(name: &str, section: &str, summary: &str) -> Roff {
    let mut page = Roff::new();
    page.control("TH", [name, section, "\"\"", concat!("gpufence ", env!("CARGO_PKG_VERSION"))]);
    // Without these, paths and options would be hyphenated, and lines stretched to the right margin.
    page.control("nh", []).control("ds", ["AD", "l"]).control("ad", ["l"]);
    page.control("SH", ["NAME"]).text([roman(format!("{name} - {summary}"))]);
    page
}

/// Returns the sections that come before the options of `command`.
fn opening_sections(command: &Command, page: &Page) -> Roff {
    let summary = command.get_about().map(ToString::to_string).unwrap_or_default();
    let mut sections = begin_page(&page.command.replace(' ', "-"), "1", &summary);
    // clap_mangen's own synopsis would leave out the values of options.
    let usage = command.clone().render_usage().to_string();
    let arguments = usage.split_once(page.command).map_or("", |(_, arguments)| arguments);
    sections.control("SH", ["SYNOPSIS"]).text([bold(page.command), roman(arguments)]);
    sections.control("SH", ["DESCRIPTION"]);
    for paragraph in page.description {
        sections.control("PP", []).text(with_bold_code(paragraph));
    }
    sections
}

/// Returns the sections that come after the options and the subcommands.
fn closing_sections(page: &Page) -> Roff {
    let mut sections = Roff::new();
    for (heading, items) in [("EXIT STATUS", page.statuses), ("FILES", page.files)] {
        sections.control("SH", [heading]);
        for (name, meaning) in items {
            sections.control("TP", []).text([bold(*name)]).text(with_bold_code(meaning));
        }
    }
    sections.control("SH", ["EXAMPLES"]);
    for (purpose, line) in page.examples {
        sections.control("PP", []).text(with_bold_code(purpose));
        sections.control("RS", []).control("nf", []).text([bold(*line)]).control("fi", []).control("RE", []);
    }
    let other_page = if page.command == "gpufence" { "gpufence.toml(5)" } else { "gpufence(1)" };
    sections.control("SH", ["SEE ALSO"]).text([roman(other_page)]);
    sections.control("PP", []).text([roman(page.pointer_to_manual())]);
    sections
}

/// Returns `text` with all that stands between backticks in bold, and without the backticks.
fn with_bold_code(text: &str) -> Vec<Inline> {
    let parts = text.split('`').enumerate();
    parts.map(|(index, part)| if index % 2 == 0 { roman(part) } else { bold(part) }).collect()
}

/// Returns the page on config.toml. In [`SETTINGS`], each explanation is a comment that comes before its settings.
fn settings_page() -> Roff {
    let mut page = begin_page("gpufence.toml", "5", "the settings of gpufence");
    page.control("SH", ["DESCRIPTION"]).text(with_bold_code(
        "/etc/gpufence/config.toml is a TOML file, and no setting in it is needed. Restart slurmd after a change; PBS and \
         LSF notice one by themselves. While the file has a mistake, `gpufence check` names it, and the last good \
         settings stay in use.",
    ));
    page.control("SH", ["SETTINGS"])
        .text([roman("Each is shown with its default, or with an example if it has none.")]);
    for line in SETTINGS.lines().skip_while(|line| !line.is_empty()).filter_map(|line| line.strip_prefix('#'))
    {
        match line.strip_prefix(' ') {
            Some(explanation) => page.control("PP", []).text(with_bold_code(explanation)),
            None => page.control("RS", []).text([bold(line)]).control("RE", []),
        };
    }
    page.control("SH", ["SEE ALSO"]).text([roman("gpufence(1), and configuration.md in the full manual.")]);
    page
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_manual_page_of_each_command_has_all_sections() {
        let share = tempfile::tempdir().unwrap();
        write(crate::Arguments::command(), share.path()).unwrap();
        assert!(share.path().join("man/man1/gpufence-config-slurm.1").exists());
        for file in fs::read_dir(share.path().join("man/man1")).unwrap() {
            let page = fs::read_to_string(file.unwrap().path()).unwrap();
            let headings = page.lines().filter_map(|line| line.strip_prefix(".SH "));
            assert_eq!(
                Vec::from_iter(headings.filter(|&heading| heading != "SUBCOMMANDS")).join(" "),
                r#"NAME SYNOPSIS DESCRIPTION OPTIONS "EXIT STATUS" FILES EXAMPLES "SEE ALSO""#,
                "{page}"
            );
        }
    }
}
