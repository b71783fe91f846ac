//! Reads the blocks of commands and settings out of the manual, so that tests run them as a reader would.

use testbed::supplies;

/// Returns the blocks in `language` under the `##` heading of a page that starts with `heading`. The tests run as
/// root, so `sudo` is left out.
pub fn blocks(page: &str, heading: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(supplies::project().join("docs").join(page)).unwrap();
    let section = text.split("\n## ").find(|section| section.starts_with(heading));
    let section = section.unwrap_or_else(|| panic!("docs/{page} has no heading {heading:?}"));
    let fenced = section.split("```").filter_map(|block| block.strip_prefix(&format!("{language}\n")));
    let blocks: Vec<String> = fenced.map(|block| block.replace("sudo ", "")).collect();
    assert!(!blocks.is_empty(), "docs/{page} has no {language} block under {heading:?}");
    blocks
}
