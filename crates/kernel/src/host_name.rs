//! The name of this machine.

/// Returns this machine's host name without its domain, such as `gpu01` for `gpu01.example.org`.
pub fn short_host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split('.').next().unwrap_or_default().to_owned()
}
