//! The name of this machine, and how hosts' names are compared.

/// Returns this machine's host name without its domain, such as `gpu01` for `gpu01.example.org`.
pub fn short_host_name() -> String {
    without_domain(&rustix::system::uname().nodename().to_string_lossy()).to_owned()
}

/// Whether two hosts' names are the same, ignoring their letter case and their domains.
pub fn is_same_host(first: &str, second: &str) -> bool {
    without_domain(first).eq_ignore_ascii_case(without_domain(second))
}

/// Returns the part of a host's name before its first dot.
fn without_domain(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}
