//! On a real server and scheduler. One MoM stands for all hosts.

use fastrand::Rng;
use testbed::machine::as_user;
use testbed::nodes;
use testbed::pbs::Complex;

use super::{assert_agreement, counts, last_fix, saved, why, why_json};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![the_printed_command_starts_a_job_that_a_missing_label_held, fits_now_agrees_with_the_scheduler];

/// Each of `vnodes` is a name and its settings.
fn complex(site: &Site, vnodes: &[(String, Vec<String>)]) -> Complex {
    let complex = Complex::stock(site.machine(&nodes::without_gpus()));
    complex.ok(r#"qmgr -c 'create resource ngpus type=long, flag=nh'
        qmgr -c 'create resource qlist,gpu_model type=string_array, flag=h'
        qmgr -c 'create resource fast type=boolean, flag=h'
        sed -i '/^resources:/s/"$/, ngpus, qlist, gpu_model, fast"/' /var/spool/pbs/sched_priv/sched_config
        kill -HUP $(</var/spool/pbs/sched_priv/sched.lock)"#);
    let settings = vnodes
        .iter()
        .flat_map(|(name, settings)| settings.iter().map(move |setting| format!("{name}: {setting}\n")));
    let natural = "n1: resources_available.ncpus = 0\nn1: resources_available.mem = 0\n";
    complex.write(
        "/var/spool/pbs/mom_priv/config.d/vnodes",
        format!("$configversion 2\n{natural}{}", settings.collect::<String>()),
    );
    complex.ok("pbs.sh stop-mom INT; pbs.sh start-mom");
    complex.wait_until_free(&vnodes.last().unwrap().0);
    complex
}

fn available(settings: &str) -> Vec<String> {
    settings
        .split_whitespace()
        .map(|setting| format!("resources_available.{}", setting.replace('=', " = ")))
        .collect()
}

fn the_printed_command_starts_a_job_that_a_missing_label_held(site: &Site) {
    let mut vnodes = vec![("node0115".to_owned(), available("host=node0115 ncpus=0 mem=0 qlist=devGpuHost"))];
    let child =
        [available("host=node0115 ncpus=4 mem=125gb ngpus=1"), vec!["sharing = default_excl".to_owned()]]
            .concat();
    vnodes.extend((0..8).map(|number| (format!("node0115[{number}]"), child.clone())));
    let complex = complex(site, &vnodes);
    complex.qmgr(
        "create queue gpu-devel queue_type=e, enabled=true, started=true, default_chunk.qlist=devGpuHost",
    );
    complex.qmgr("set server scheduler_iteration=600");
    let job = complex.submit("-q gpu-devel -l select=1:mem=24gb:ncpus=4:ngpus=1", "sleep 600");
    complex.wait_for_job(&job, "comment = .*qlist");

    let from_the_ticket =
        saved::label_missing(&["pbsnodes-av.json", "qstat-f.as-user.json", "qstat-Qf.json", "qstat-Bf.json"])
            .stdout;
    assert_eq!(last_fix(&why(&complex, &job)), last_fix(&from_the_ticket));
    complex.ok(last_fix(&from_the_ticket));
    complex.wait_for_job(&job, "job_state = R");

    complex.ok(r#"qmgr -c 'set node node0115[7] state=offline, comment="bad fan"'"#);
    let table = complex.ok(&as_user("gpufence avail"));
    assert_eq!(counts(&table, "gpu"), "8 7 6 1 0 1");
    assert_contains(&table, "1 GPU barred on node0115: offline (bad fan)");
    let large = complex.submit("-q gpu-devel -l select=1:ncpus=4:ngpus=8", "true");
    let explanation = why(&complex, &large);
    assert_contains(&explanation, &format!("held by job {job} (1 GPU)"));
    assert_contains(last_fix(&explanation), "select=1:ngpus=6:ncpus=4");
    complex.ok(&as_user(last_fix(&explanation)));
    complex.qmgr("set server scheduling=true");
    complex.finish(&large);
    let all_but_one = complex.submit("-q gpu-devel -l select=7:ncpus=1:ngpus=1", "true");
    let explanation = why(&complex, &all_but_one);
    assert_contains(&explanation, "must wait: node0115[7] is offline (bad fan).");
    complex.ok(explanation.lines().find(|line| line.contains("qmgr")).unwrap());
    complex.finish(&all_but_one);
}

/// The hosts of a case have a label of their own, which its job asks for.
fn fits_now_agrees_with_the_scheduler(site: &Site) {
    const CASES: usize = 80;
    let mut random = Rng::with_seed(7);
    let (mut vnodes, mut setting, mut requests) = (Vec::new(), String::new(), Vec::new());
    for case in 0..CASES {
        for host in (0..random.u8(1..=3)).map(|number| format!("c{case}h{number}")) {
            let sharing =
                random.choice(["default_shared", "default_shared", "default_excl", "ignore_excl"]).unwrap();
            let fast = random.choice(["", "fast=True", "fast=False"]).unwrap();
            for name in (0..random.u8(1..=3)).map(|number| format!("{host}v{number}")) {
                let label = if random.u8(..8) > 0 { format!("qlist=c{case},all") } else { String::new() };
                let model = random.choice(["a100", "a100", "t4", "a100,t4"]).unwrap();
                let (cpus, gb, gpus) = (random.u8(1..=6), 4 * random.u8(1..=4), random.u8(..4));
                let stock = available(&format!(
                    "host={host} ncpus={cpus} mem={gb}gb ngpus={gpus} gpu_model={model} {label} {fast}"
                ));
                setting += &match random.u8(..8) {
                    0 => format!("qmgr -c 'set node {name} state=offline'\n"),
                    1 | 2 => {
                        let select = format!(
                            "1:vnode={name}:ncpus={}:mem=3gb:ngpus={}",
                            random.u8(1..=cpus),
                            random.u8(..=gpus)
                        );
                        as_user(&format!("cd /tmp/home; qsub -l select={select} -- /bin/sleep 900")) + "\n"
                    }
                    _ => String::new(),
                };
                vnodes.push((name, [stock, vec![format!("sharing = {sharing}")]].concat()));
            }
        }
        let chunks = (0..random.u8(..5).saturating_sub(2).max(1)).map(|_| {
            let label = random
                .choice(["", "", ":gpu_model=a100", ":gpu_model=t4", ":fast=true", ":fast=false"])
                .unwrap();
            let [count, cpus, gpus] = [random.u8(..4).max(2) - 1, random.u8(1..=4), random.u8(..3)];
            format!(
                "{count}:ncpus={cpus}:mem={}mb:ngpus={gpus}:qlist=c{case}{label}",
                2000 * random.u32(1..=4)
            )
        });
        let select = chunks.collect::<Vec<_>>().join("+");
        requests.push(format!(
            "-l select={select} -l place={}",
            random.choice(["free", "free", "pack", "scatter", "excl", "exclhost", "shared"]).unwrap()
        ));
    }
    let complex = complex(site, &vnodes);
    complex.ok(&setting);
    complex.wait_until("[[ -z $(qselect -s Q) ]]");
    let jobs: Vec<_> =
        requests.iter().map(|request| complex.submit(&format!("-h {request}"), "sleep 900")).collect();
    let reports: Vec<_> = jobs.iter().map(|job| why_json(&complex, job)).collect();
    let listing = complex.ok("pbsnodes -av | grep -E '^c|state =|sharing|ncpus|ngpus|[.]mem|qlist|gpu_model|fast' | tr -d ' \n' | sed 's/resources_//g; s/c[0-9]*h[0-9]v[0-9]state/\\n&/g'");
    complex.ok(&format!("qrls {}", jobs.join(" ")));
    complex.wait_until(&format!(
        "sleep 1; (($(qstat -fw {} | grep -cE 'comment = (Not Running|Can Never Run|Job run)') == {CASES}))",
        jobs.join(" ")
    ));
    let cases = reports.into_iter().enumerate().map(|(case, report)| {
        let own: Vec<_> = listing.lines().filter(|line| line.starts_with(&format!("c{case}h"))).collect();
        let job = complex.job(&jobs[case]);
        (
            format!("{}\n{}\n{}", requests[case], own.join("\n"), job["comment"]),
            report,
            job["job_state"] == "R",
        )
    });
    assert_agreement(&cases.collect::<Vec<_>>(), CASES);
}
