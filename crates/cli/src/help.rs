//! The description, examples, files and exit statuses of each command, which `--help` and the manual pages share.
//!
//! These texts are added to clap's commands only when help is to be printed, so an ordinary start pays nothing for them.

mod files;
mod jobs;
mod node;
mod schedulers;

use std::fmt::Write;

use clap::Command;
use clap::error::ErrorKind;

/// The width to which `--help` wraps these texts.
const WIDTH: usize = 100;

/// All that is said about one command, apart from the summary and the options, which are in its clap definition.
pub struct Page {
    /// The words that start the command, such as `gpufence config slurm`.
    pub command: &'static str,
    /// The paragraphs of the description.
    pub description: &'static [&'static str],
    /// For each example, what it is for and what to type.
    pub examples: &'static [(&'static str, &'static str)],
    /// The path of each file that the command reads or writes, and what the file holds.
    pub files: &'static [(&'static str, &'static str)],
    /// Each exit status, and what it means.
    pub statuses: &'static [(&'static str, &'static str)],
    /// The page in `docs/` that has the details.
    pub manual: &'static str,
}

/// The exit status of a command that has done its work, and has no findings to report.
const DONE: (&str, &str) = ("0", "The command has done its work.");
/// The exit status that `main` gives for an error, and clap for a mistake in the command line.
const COULD_NOT_RUN: (&str, &str) = ("2", "The command could not run. Standard error says why.");

impl Page {
    /// Returns the page of the command that these `words` start, or `None` for a hidden command.
    pub fn of(words: &str) -> Option<&'static Self> {
        Self::all().find(|page| page.command == words)
    }

    /// Returns the pages of all commands.
    fn all() -> impl Iterator<Item = &'static Self> {
        [node::PAGES, jobs::PAGES, schedulers::PAGES].into_iter().flatten()
    }

    /// Returns the sentence that says where the details are.
    pub fn pointer_to_manual(&self) -> String {
        format!(
            "The details are in docs/{} of the full manual, which is in /usr/share/doc/gpufence or \
             /usr/local/share/doc/gpufence.",
            self.manual
        )
    }

    /// Formats the examples, with which `-h` ends.
    fn examples_as_text(&self) -> String {
        let mut text = "Examples:\n".to_owned();
        for (purpose, line) in self.examples {
            let _ = writeln!(text, "{}      {line}", wrap(purpose, 2));
        }
        text
    }

    /// Formats all that follows the options in `--help`.
    fn sections_as_text(&self) -> String {
        let mut text = self.examples_as_text() + "\nFiles:\n";
        for (path, purpose) in self.files {
            let _ = write!(text, "  {path}\n{}", wrap(purpose, 6));
        }
        text += "\nExit status:\n";
        for (status, meaning) in self.statuses {
            let _ = write!(text, "  {status:<3} {}", wrap(meaning, 6).trim_start());
        }
        text + "\n" + &wrap(&self.pointer_to_manual(), 0)
    }
}

/// Prints what clap has to say about a command line that starts no command, and exits. If that is help, the command
/// line is parsed again with the pages added to `command`.
pub fn exit_with(error: clap::Error, command: Command) -> ! {
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            with_pages(command, "gpufence").try_get_matches().err().unwrap_or(error).exit()
        }
        _ => error.exit(),
    }
}

/// Adds their pages to the help of `command`, which these `words` start, and of all its subcommands.
fn with_pages(command: Command, words: &str) -> Command {
    let Some(page) = Page::of(words) else { return command };
    let paragraphs: Vec<_> = page.description.iter().map(|paragraph| wrap(paragraph, 0)).collect();
    command
        .long_about(paragraphs.join("\n").trim_end().to_owned())
        .after_help(page.examples_as_text())
        .after_long_help(page.sections_as_text())
        .mut_subcommands(|subcommand| {
            let words = format!("{words} {}", subcommand.get_name());
            with_pages(subcommand, &words)
        })
}

/// Breaks `text` into lines of at most [`WIDTH`] columns, each with an `indent` and a line end.
fn wrap(text: &str, indent: usize) -> String {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= WIDTH => line.extend([" ", word]),
            _ => lines.push(" ".repeat(indent) + word),
        }
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::Arguments;

    /// Returns the words that start `command` and each of its subcommands that is not hidden.
    fn shown_commands(command: &Command, words: String) -> Vec<String> {
        let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
        let below = shown.flat_map(|below| shown_commands(below, format!("{words} {}", below.get_name())));
        below.chain([words.clone()]).collect()
    }

    /// Returns the gpufence command in a line of shell, from the program's name up to a pipe, a redirection or a closing
    /// bracket. Text in single quotes is one word.
    fn gpufence_command_in(line: &str) -> Option<Vec<&str>> {
        let (_, rest) = line.split_once("gpufence ")?;
        let mut words = vec!["gpufence"];
        for (index, part) in rest.split(['|', '>', '<', ')']).next()?.split('\'').enumerate() {
            if index % 2 == 0 { words.extend(part.split_whitespace()) } else { words.push(part) }
        }
        Some(words)
    }

    #[test]
    fn each_shown_command_has_a_whole_page_and_no_page_lacks_its_command() {
        let commands = shown_commands(&Arguments::command(), "gpufence".to_owned());
        assert_eq!(
            BTreeSet::from_iter(commands.iter().map(String::as_str)),
            Page::all().map(|page| page.command).collect()
        );
        for page in Page::all() {
            let sizes = [page.description.len(), page.examples.len(), page.files.len(), page.statuses.len()];
            assert!(!sizes.contains(&0), "{} lacks a section", page.command);
            let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page.manual);
            assert!(manual.is_file(), "{} is missing", manual.display());
        }
    }

    #[test]
    fn each_page_shows_its_own_command_and_every_example_parses() {
        for page in Page::all() {
            let examples: Vec<_> =
                page.examples.iter().filter_map(|(_, line)| gpufence_command_in(line)).collect();
            let own = Vec::from_iter(page.command.split(' '));
            assert!(examples.iter().any(|words| words.starts_with(&own)), "{} has no example", page.command);
            for words in examples {
                let error = Arguments::try_parse_from(&words).err();
                assert!(error.is_none(), "{words:?}: {error:?}");
            }
        }
    }

    #[test]
    fn the_long_help_has_the_whole_page_and_the_short_help_has_the_examples() {
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        for page in Page::all() {
            let help = |option| {
                let command = with_pages(Arguments::command(), "gpufence");
                squeezed(
                    &command
                        .try_get_matches_from(page.command.split(' ').chain([option]))
                        .unwrap_err()
                        .to_string(),
                )
            };
            let (short, long) = (help("-h"), help("--help"));
            for text in [page.description[0], page.examples[0].1, page.files[0].0, page.manual] {
                assert!(long.contains(&squeezed(text)), "{} --help lacks {text:?}", page.command);
            }
            assert!(
                short.contains(&squeezed(page.examples[0].1)) && !short.contains("Exitstatus:"),
                "{short}"
            );
        }
    }
}
