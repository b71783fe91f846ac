//! A capture is a file that records everything discovery read on a node. Replaying it on any machine gives
//! the same inventory.
//!
//! It is a single JSON document and is never unpacked. It contains no serial number or host name, since
//! discovery reads none. Of the kernel's log it has only NVIDIA's Xids, which can name a process.

use std::io;
use std::path::Path;

use kernel::files::{self, ReadError};
use kernel::stored::Format;
use model::health::Severities;
use model::inventory::{Gpu, Inventory};
use serde::{Deserialize, Serialize};

use crate::discover::nvml::{NvmlSource, Report};
use crate::discover::tree::{Transcript, Tree};
use crate::discover::{self, Sources};

/// The version of the capture file's format.
const FORMAT: Format<Capture> = Format::new(1);
const MAX_BYTES: u64 = 16 << 20;

/// All the inputs of one discovery.
#[derive(Serialize, Deserialize)]
pub struct Capture {
    /// The files, folders and links that discovery read.
    tree: Transcript,
    /// What NVML reported.
    nvml: Report,
    /// The GPUs in the node's snapshot. Discovery needs them to notice that a GPU has been lost.
    earlier: Vec<Gpu>,
}

impl Capture {
    /// Runs discovery with `root` in place of `/`, and records everything that it reads. It runs in this process, so a
    /// driver can block it unless the caller uses the watchdog.
    pub fn take(root: &Path, nvml: &NvmlSource, earlier: Vec<Gpu>) -> Self {
        let tree = Tree::recording(root);
        let report = std::cell::RefCell::new(Report::default());
        let ask_and_record = |awake: Option<&[_]>| {
            report.replace(nvml.report(&Tree::at(root), awake));
            report.borrow().clone()
        };
        discover::discover(&Sources {
            tree: &tree,
            nvml: &ask_and_record,
            earlier: &earlier,
            severities: &Severities::default(),
        });
        Self { tree: tree.into_transcript(), nvml: report.take(), earlier }
    }

    /// Reads a capture from the file at `path`. A leading byte order mark is ignored.
    pub fn load(path: &Path) -> Result<Self, ReadError> {
        let read_error = |cause| ReadError { path: path.to_owned(), cause };
        let text = files::read_limited(path, MAX_BYTES).map_err(read_error)?;
        FORMAT
            .decode(text.trim_start_matches('\u{feff}').as_bytes())
            .map_err(|cause| read_error(io::Error::other(cause)))
    }

    /// Writes this capture to the file at `path`, overwriting any that is there.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        std::fs::write(path, FORMAT.encode(self)?)
    }

    /// Runs discovery on the recorded inputs and returns the inventory. `path` is used only in messages,
    /// which name each recorded file as if it were below `path`.
    pub fn replay(&self, path: &Path, severities: &Severities) -> Inventory {
        let tree = Tree::replaying(path, self.tree.clone());
        discover::discover(&Sources {
            tree: &tree,
            nvml: &|_| self.nvml.clone(),
            earlier: &self.earlier,
            severities,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::discover::tree::Answer;
    use model::grant::Grant;

    /// Returns a capture in format 1 of a synthetic node with GPUs of all three vendors.
    fn format_1() -> Capture {
        FORMAT.decode(include_bytes!("../../../tests/formats/capture-1.json")).unwrap()
    }

    #[test]
    fn a_capture_of_format_1_opens_whole() {
        let inventory = format_1().replay(Path::new("/"), &Severities::default());
        let expected =
            [("a100_1g.5gb", 1), ("flex_170_vf2", 2), ("max_1550", 1), ("mi300x_dpx", 2), ("t4", 1)];
        assert_eq!((inventory.counts(), inventory.problems()), (expected.into(), Vec::new()));
    }

    #[test]
    fn two_units_of_one_gpu_behind_one_file_are_not_offered() {
        let text = include_str!("../../../tests/formats/capture-1.json").replace("renderD141", "renderD140");
        let inventory =
            FORMAT.decode(text.as_bytes()).unwrap().replay(Path::new("/"), &Severities::default());
        assert_eq!(
            inventory.all_faults(),
            ["gpu4: its driver gives /dev/dri/renderD140 to two units, so no fence could keep them apart"]
        );
        assert_eq!(inventory.counts().get("flex_170_vf2"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_damage_makes_one_grant_open_another_units_file(
            edits in proptest::collection::vec((any::<Index>(), any::<Index>(), "[0-9]{0,21}|\\PC{0,9}|-1|12[89]"), 1..8),
        ) {
            let mut capture = format_1();
            for (file, word, replacement) in edits {
                let position = file.index(capture.tree.files.len());
                if let Some(Answer::Content(text)) = capture.tree.files.values_mut().nth(position) {
                    let old = word.get(&text.split([' ', '\n']).collect::<Vec<_>>()).to_string();
                    *text = text.replacen(&old, &replacement, 1);
                }
            }
            let inventory = capture.replay(Path::new("/"), &Severities::default());
            for granted in inventory.offered() {
                let rules = Grant::new(&inventory, [granted]).rules();
                for other in inventory.offered().into_iter().filter(|other| *other != granted) {
                    prop_assert!(!rules.allow(other.unit.own_file().unwrap().number()), "{}", other.unit.name);
                }
            }
        }
    }
}
