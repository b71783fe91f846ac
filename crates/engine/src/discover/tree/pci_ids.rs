//! Reads the PCI id database, which distributions ship for `lspci`.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

const DATABASE_PATHS: [&str; 2] = ["usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids"];
/// The most that is read of the database, which has about 1.5 MB.
const MAX_BYTES: u64 = 16 << 20;

/// Looks up a device's name in the database below `root`. If `root` has no database, which is usual for a
/// copied tree, this machine's is used. Fails with `NotFound` if there is no database or no entry.
pub fn device_name(root: &Path, vendor: u16, device: u16) -> io::Result<String> {
    let paths =
        [root, Path::new("/")].into_iter().flat_map(|root| DATABASE_PATHS.map(|path| root.join(path)));
    let database = paths.into_iter().find(|path| path.is_file()).ok_or(io::ErrorKind::NotFound)?;
    let lines = BufReader::new(fs::File::open(database)?.take(MAX_BYTES)).split(b'\n').map_while(Result::ok);
    let (vendor, device) = (format!("{vendor:04x} "), format!("\t{device:04x} "));
    let mut vendor_section = lines
        .skip_while(|line| !line.starts_with(vendor.as_bytes()))
        .skip(1)
        .take_while(|line| !line.first().is_some_and(u8::is_ascii_hexdigit));
    let line =
        vendor_section.find(|line| line.starts_with(device.as_bytes())).ok_or(io::ErrorKind::NotFound)?;
    Ok(String::from_utf8_lossy(&line[device.len()..]).trim().to_owned())
}
