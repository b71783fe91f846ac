//! Turns an input into files, for the readers that take a path.

use std::path::PathBuf;

use tempfile::TempDir;

/// A temporary folder, which is removed when this value is dropped.
pub struct Folder(TempDir);

impl Folder {
    /// Makes an empty folder.
    pub fn empty() -> Self {
        Self(TempDir::new().expect("cannot make a temporary folder"))
    }

    /// Writes a file into this folder and returns its path.
    pub fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, content).expect("cannot write a temporary file");
        path
    }

    /// Writes the parts of `input` as the configuration files `names`, and returns the path of the first.
    ///
    /// Each `/` becomes `_`, so that an include line cannot name a file outside this folder.
    pub fn write_conf_files(&self, names: &[&str], input: &[u8]) -> PathBuf {
        let confined: Vec<_> = input.iter().map(|&byte| if byte == b'/' { b'_' } else { byte }).collect();
        for (name, content) in names.iter().zip(split(&confined)) {
            self.write(name, content);
        }
        self.0.path().join(names[0])
    }
}

/// Splits an input into the contents of up to four files. A form feed stands between two files.
pub fn split(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input.splitn(4, |&byte| byte == b'\x0c')
}
