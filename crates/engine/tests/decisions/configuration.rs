//! The last good configuration, which stands in for a file with a mistake.

use std::fs;

use kernel::fence::Version::V2;
use model::config::Fallback;
use serde::Deserialize;

use crate::host::Host;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    limit: u32,
}

/// Writes the site's file or removes it, and returns the limit that is then in force and what stands in for the file.
fn load(host: &Host, text: Option<&str>) -> (u32, Option<Fallback>) {
    let path = host.path("config.toml");
    text.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
    let (settings, mistake) = host.engine.load_config_or_last_good::<Settings>(&path);
    (settings.limit, mistake.map(|mistake| mistake.fallback))
}

#[test]
fn a_mistake_brings_back_the_latest_good_settings() {
    let host = Host::new(V2);
    assert_eq!(load(&host, Some("limit = 1")), (1, None));
    assert_eq!(load(&host, Some("limit = 2")), (2, None));
    assert_eq!(load(&host, Some("limti = 3")), (2, Some(Fallback::LastGoodCopy)));
    assert_eq!(load(&host, None), (0, None));
    assert_eq!(load(&host, Some("limti = 3")), (0, Some(Fallback::LastGoodCopy)));
}

#[test]
fn a_mistake_without_a_copy_leaves_the_settings_unknown_and_names_its_line() {
    let host = Host::new(V2);
    assert_eq!(load(&host, Some("\nlimti = 3")), (0, Some(Fallback::Nothing)));
    let (_, mistake) = host.engine.load_config_or_last_good::<Settings>(&host.path("config.toml"));
    assert!(mistake.unwrap().description.contains("config.toml, line 2"));
}

#[test]
fn a_copy_that_cannot_be_renewed_is_not_used_later() {
    let host = Host::new(V2);
    load(&host, Some("limit = 1"));
    // A folder in the place of the draft keeps even root from saving.
    let thread = rustix::thread::gettid().as_raw_nonzero();
    fs::create_dir(host.path(&format!("lasting/last-good-config.draft{thread}"))).unwrap();
    assert_eq!(load(&host, Some("limit = 2")), (2, None));
    assert_eq!(load(&host, Some("limti = 3")), (0, Some(Fallback::Nothing)));
}
