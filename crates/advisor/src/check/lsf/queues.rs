//! Checks that the queues and the application profiles run our hooks.

use kernel::files::ReadError;

use crate::check::Host;
use crate::check::finding::{Finding, Kind, advice, replace};
use crate::setup::lsf::site::Site;
use crate::setup::lsf::{Hook, conf};

const QUEUE: Kind =
    advice("lsf-queue-lines", "the queue's jobs are fenced, but lack variables such as CUDA_VISIBLE_DEVICES");
/// The effect if a queue lacks only our `PRE_EXEC`.
const WITHOUT_PRE_EXEC: &str =
    "a job that cannot have its units is requeued or ended by eexec, instead of going back to pending";
const PROFILE: Kind = advice(
    "lsf-profile-starter",
    "this starter replaces the queue's, so the profile's jobs are fenced, but lack variables such as CUDA_VISIBLE_DEVICES",
);

/// Checks that every queue in lsb.queues has our `PRE_EXEC` and `JOB_STARTER`; a fix keeps the site's own value too.
/// Fails if there is no such file or it cannot be read.
pub fn check_queues(host: &Host, site: &Site) -> Result<Vec<Finding>, ReadError> {
    let lines = conf::read(&site.batch_folder()?.join("lsb.queues"))?;
    let mut findings = Vec::new();
    for queue in conf::sections(&lines, "Queue") {
        let name = conf::parameter(queue.body, "QUEUE_NAME").map_or("a queue", |(_, name)| name);
        for (hook, kind) in
            [(Hook::PreExec, Kind { effect: WITHOUT_PRE_EXEC, ..QUEUE }), (Hook::JobStarter, QUEUE)]
        {
            let fix = match conf::parameter(queue.body, hook.key()) {
                Some((_, value)) if value.contains(hook.marker()) => continue,
                Some((place, own)) => {
                    replace(place, [hook.line(&host.prefix, Some(own).filter(|own| !own.is_empty()))])
                }
                None => replace(&queue.end.0, [&hook.line(&host.prefix, None), &queue.end.1]),
            };
            findings.push(kind.in_file(format!("{name} lacks gpufence's {}", hook.key()), fix));
        }
    }
    Ok(findings)
}

/// Checks that every profile in lsb.applications that has a `JOB_STARTER` has ours in it. A site need not have that
/// file, but it is an error if the file exists and cannot be read.
pub fn check_profiles(host: &Host, site: &Site) -> Result<Vec<Finding>, ReadError> {
    let lines = conf::read_if_any(&site.batch_folder()?.join("lsb.applications"))?;
    let hook = Hook::JobStarter;
    let check_profile = |profile: conf::Section| {
        let (place, own) = conf::parameter(profile.body, hook.key())
            .filter(|(_, own)| !own.is_empty() && !own.contains(hook.marker()))?;
        let name = conf::parameter(profile.body, "NAME").map_or("a profile", |(_, name)| name);
        let fix = replace(place, [hook.line(&host.prefix, Some(own))]);
        Some(PROFILE.in_file(format!("the {} of {name} does not run gpufence's starter", hook.key()), fix))
    };
    Ok(conf::sections(&lines, "Application").into_iter().filter_map(check_profile).collect())
}
