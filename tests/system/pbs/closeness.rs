//! Which units a job gets, on vnodes of ours and on those that the site has made.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use testbed::hardware::Hardware;
use testbed::nodes;
use testbed::pbs::Complex;
use testbed::probe::Probe;

use super::complex;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    a_job_gets_one_gpu_or_one_socket_and_whole_gpus_stay_free,
    groups_keep_no_job_from_several_hosts,
    a_sites_own_grouping_is_left_alone,
    hand_made_vnodes_keep_their_gpus_and_get_them_back,
    a_natural_vnode_with_gpus_is_a_pool_while_they_are_of_one_type,
    vnodes_of_any_name_give_their_gpu_or_no_job,
];
pub const BESIDE_THE_STOCK_HOOK: &[Named<fn(&Site)>] = named![cpus_come_from_the_socket_of_the_gpus];

/// Returns the numbers of the GPUs of which a job on a node of MI355X has units, once for each unit.
fn gpus_of(pbs: &Complex, job: &str) -> String {
    let gpu = |file: &String| Some((file.strip_prefix("renderD")?.parse::<u32>().unwrap() - 128) / 8);
    Probe::one(&pbs.output(job)).open.iter().filter_map(gpu).map(|gpu| gpu.to_string()).collect()
}

/// Submits the jobs of the ticket one by one, and checks the GPUs of each.
fn assert_units_are_close(pbs: &Complex) {
    pbs.qmgr("set node n1 resources_available.ncpus=64");
    let hold = |units: usize| pbs.hold(&format!("-l select=1:ncpus=1:ngpus={units}"));
    let [one, four, three] = [1, 4, 3].map(hold);
    assert_eq!([&one, &four, &three].map(|job| gpus_of(pbs, job)), ["0", "1111", "000"]);
    let two = hold(2);
    assert_eq!(gpus_of(pbs, &two), "22");
    let eight = hold(8);
    assert_eq!(gpus_of(pbs, &eight), "44445555");
    // The first two GPUs are whole again, and stay so.
    [one, four, three].iter().for_each(|job| pbs.delete(job));
    assert_eq!(gpus_of(pbs, &hold(1)), "2");
    assert_eq!(gpus_of(pbs, &hold(20)).len(), 20);
}

fn a_job_gets_one_gpu_or_one_socket_and_whole_gpus_stay_free(site: &Site) {
    let pbs = complex(site, &nodes::partitioned());
    // The order of groups must follow the ends of jobs without a round.
    pbs.qmgr("set hook gpufence event -= exechost_periodic");
    assert_units_are_close(&pbs);
}

fn groups_keep_no_job_from_several_hosts(site: &Site) {
    let pbs = complex(site, &nodes::partitioned());
    pbs.add_second_host(&nodes::without_gpus());
    pbs.hold("-l select=1:ncpus=1:host=n1");
    pbs.hold("-l select=1:ncpus=1:host=n2");
    // It would fit on either host alone, if that were idle.
    assert_contains(&pbs.run_job("-l select=2:ncpus=1", "sort $PBS_NODEFILE"), "n1\nn2\n");
    assert_eq!(pbs.vnodes()["n2"]["resources_available"]["ngpus"], Value::Null);
}

fn a_sites_own_grouping_is_left_alone(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::partitioned()));
    pbs.qmgr("create resource switch type=string_array, flag=h");
    pbs.qmgr("set server node_group_key=switch, node_group_enable=true");
    let grouping = || pbs.ok("qmgr -c 'print server' | grep node_group");
    let before = grouping();
    pbs.set_up_gpufence();
    assert_eq!(grouping(), before);
    assert_contains(&pbs.ok("gpufence check pbs"), "pbs-ungrouped");
    pbs.qmgr("set queue workq node_group_key=gpufence_group");
    assert_contains(&pbs.ok("gpufence check pbs"), "no findings");
    pbs.qmgr("unset queue workq node_group_key");
    pbs.ok("gpufence config pbs --remove | sh");
    assert_eq!(grouping(), before);
}

/// Starts PBS on a host that the site has cut into vnodes as in the ticket, each with four CPUs and one GPU. Their labels
/// run against their order, so that only the labels can pair them rightly.
fn with_hand_made_vnodes(site: &Site, hardware: &Hardware, count: usize) -> Complex {
    let pbs = Complex::stock(site.machine(hardware));
    pbs.qmgr("create resource ngpus type=long, flag=nh");
    pbs.qmgr("create resource gpu_id type=string, flag=h");
    let vnode = |number: usize| {
        let settings = [
            "ncpus=4".to_owned(),
            "mem=1gb".into(),
            "ngpus=1".into(),
            format!("gpu_id=gpu{}", count - 1 - number),
        ];
        settings.map(|setting| format!("n1[{number}]: resources_available.{setting}\n")).concat()
    };
    let natural = "$configversion 2\nn1: resources_available.ncpus=0\nn1: resources_available.mem=0\n";
    pbs.define_vnodes(&(natural.to_owned() + &(0..count).map(vnode).collect::<String>()));
    pbs.ok(r#"sed -i 's/^resources: "/&gpu_id, ngpus, /' /var/spool/pbs/sched_priv/sched_config"#);
    pbs.wait_until_free("n1[0]");
    pbs
}

fn hand_made_vnodes_keep_their_gpus_and_get_them_back(site: &Site) {
    let pbs = with_hand_made_vnodes(site, &nodes::mi355x("SPX", "NPS1", 1), 8);
    let settings = || {
        pbs.ok("pbsnodes -av | grep -E '^n1|resources_available|comment'; qmgr -c 'print server' | grep '^set server'")
    };
    let before = settings();
    pbs.set_up_gpufence();
    assert_eq!(pbs.vnodes().as_object().unwrap().len(), 9);
    assert_contains(&pbs.ok("gpufence check pbs"), "no findings");

    let labelled = pbs.hold("-l select=1:ncpus=4:ngpus=1:gpu_id=gpu5");
    let plain = pbs.hold("-l select=1:mem=24mb:ncpus=4:ngpus=1:gpu_model=mi355x");
    for job in [&labelled, &plain] {
        let record = pbs.job(job);
        let vnode: usize = record["exec_vnode"].as_str().unwrap()[4..5].parse().unwrap();
        assert_eq!(gpus_of(&pbs, job), (7 - vnode).to_string());
        assert!(record["exec_host"].as_str().unwrap().ends_with("*4"), "{record}");
    }
    assert_eq!(gpus_of(&pbs, &labelled), "5");
    // Only the first socket still has three free GPUs and one to spare.
    let three = pbs.hold("-l select=3:ncpus=4:ngpus=1");
    assert_eq!(BTreeSet::from_iter(gpus_of(&pbs, &three).chars().map(|gpu| gpu < '4')).len(), 1);

    // A restart must not take the jobs on these vnodes for ones from before the installation.
    pbs.configure_gpufence("withhold = ['gpu5']");
    pbs.ok("pbs.sh stop-mom INT; pbs.sh start-mom -p");
    pbs.wait_for_vnode("n1[2]", "comment = gpufence: not offered: gpu5: the configuration withholds it");
    assert_eq!(pbs.vnodes()["n1[2]"]["resources_available"]["ngpus"], 0);
    assert!(!pbs.mom_log().contains("without a fence"));

    [labelled, plain, three].iter().for_each(|job| pbs.delete(job));
    pbs.ok("gpufence config pbs --remove | sh; pbs.sh stop-mom INT; pbs.sh start-mom -p");
    pbs.wait_until_free("n1[0]");
    assert_eq!(settings(), before);

    // With a GPU too few, nobody can tell which vnode has lost its own.
    pbs.plug(&nodes::mi355x_at(&[0x15, 0x25, 0x35], "SPX", "NPS1", 1));
    pbs.ok("rm -r /run/gpufence/inventory.json /etc/gpufence");
    pbs.set_up_gpufence();
    pbs.wait_for_vnode("n1[gpu2]", "available.ngpus = 1");
    pbs.wait_for_round();
    assert_contains(&pbs.ok("gpufence check pbs"), "pbs-vnode-unpaired");
}

fn vnodes_of_any_name_give_their_gpu_or_no_job(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::mi355x_at(&[0x05, 0x15], "SPX", "NPS1", 1)));
    pbs.qmgr("create resource ngpus type=long, flag=nh");
    pbs.qmgr("create resource gpu_model type=string, flag=h");
    let vnode = |name| format!("{name}: resources_available.ncpus=1\n{name}: resources_available.ngpus=1\n");
    pbs.define_vnodes(&format!(
        "$configversion 2\nn1: resources_available.ncpus=0\n{}",
        ["left", "n1[gpu7]"].map(vnode).concat()
    ));
    pbs.wait_until_free("left");
    pbs.qmgr("set node left resources_available.gpu_model=MI355X");
    assert_contains(&pbs.run("gpufence config pbs | sed s/freq=60/freq=2/ | sh").stderr, "Restart each MoM");
    // The server sends its definitions to the MoMs a second later.
    pbs.wait_until("grep -q '^gpu_model.*string_array' /var/spool/pbs/mom_priv/hooks/resourcedef");
    pbs.ok("pbs.sh stop-mom INT; pbs.sh start-mom");
    pbs.set_up_gpufence();
    let gpu_of = |vnode| {
        let job = pbs.submit(&format!("-l select=1:ngpus=1:vnode={vnode}"), "open-probe");
        pbs.finish(&job);
        gpus_of(&pbs, &job)
    };
    assert_eq!(["left", "n1[gpu7]"].map(gpu_of), ["0", "1"]);
    pbs.qmgr("create resource slot type=string, flag=h");
    pbs.qmgr("set node left resources_available.slot=gpu1");
    pbs.wait_for_round();
    assert_eq!(gpu_of("left"), "1");

    // Without what the hook has saved, it cannot tell which GPU is this vnode's.
    pbs.qmgr("set hook gpufence event -= exechost_periodic");
    pbs.wait_until("! grep -q periodic /var/spool/pbs/mom_priv/hooks/gpufence.HK && sleep 3");
    pbs.ok("rm /var/spool/pbs/mom_priv/gpufence.json");
    let job = pbs.submit("-W run_count=19 -l select=1:ngpus=1:vnode=left", "open-probe");
    pbs.wait_for_job(&job, "job_state = H");
    assert_eq!(pbs.output(&job), "");
    pbs.delete(&job);

    pbs.ok("pbs.sh stop-mom INT");
    pbs.wait_for_vnode("n1", "state = .*down");
    assert_contains(&pbs.run("gpufence config pbs --remove | sh").stderr, "Run this again");
    pbs.ok("pbs.sh start-mom");
    pbs.wait_until_free("left");
    pbs.ok("gpufence config pbs --remove | sh");
    let vnodes = pbs.vnodes();
    let types = ["left", "n1[gpu7]"].map(|vnode| vnodes[vnode]["resources_available"]["gpu_model"].clone());
    assert_eq!(
        json!([types, vnodes["n1[gpu7]"]["resources_available"]["ngpus"]]),
        json!([["MI355X", null], 1])
    );
}

fn a_natural_vnode_with_gpus_is_a_pool_while_they_are_of_one_type(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::partitioned()));
    pbs.qmgr("create resource ngpus type=long, flag=nh");
    pbs.qmgr("set node n1 resources_available.ngpus=8");
    pbs.set_up_gpufence();
    let offer = || {
        let resources = pbs.vnodes()["n1"]["resources_available"].take();
        json!([resources["ngpus"], resources["gpu_model"]])
    };
    assert_eq!(offer(), json!([32, "mi355x_qpx"]));
    assert_units_are_close(&pbs);
    pbs.ok("qdel $(qselect)");
    pbs.wait_until("[[ -z $(qselect) ]]");

    let job = pbs.hold("-l select=1:ncpus=4:ngpus=1");
    assert_eq!(pbs.job(&job)["exec_host"], "n1/0*4");
    pbs.qmgr("set server scheduling=false");
    let at_once: Vec<_> =
        (0..12).map(|_| pbs.submit("-l select=1:ngpus=2", "open-probe; sleep 1000")).collect();
    pbs.qmgr("set server scheduling=true");
    at_once.iter().for_each(|job| pbs.wait_until(&format!("[[ -s /tmp/home/{job} ]]")));
    let open: BTreeSet<_> =
        at_once.iter().chain([&job]).flat_map(|job| Probe::one(&pbs.output(job)).open).collect();
    assert_eq!(open.len(), 25);
    assert!(at_once.iter().all(|job| pbs.job(job)["run_count"] == 1));
    pbs.ok(&format!("qdel {}", at_once.join(" ")));

    let mut mixed = nodes::partitioned();
    mixed.add_nvidia(&nodes::nvidia("NVIDIA H100 80GB HBM3", 0xfa, 0, 1));
    pbs.plug(&mixed);
    pbs.wait_for_vnode("n1[gpu0p0]", &format!("the processes of pbs:{job} still hold it"));
    assert_eq!(offer(), json!([0, "h100,mi355x_qpx"]));
    pbs.plug(&nodes::partitioned());
    pbs.ok("rm -r /run/gpufence/inventory.json /var/lib/gpufence");
    pbs.wait_for_vnode("n1", "available.ngpus = 31");
    pbs.delete(&job);
    pbs.wait_for_vnode("n1", "available.ngpus = 32");
    pbs.ok("gpufence config pbs --remove | sh");
    assert_eq!(offer(), json!([8, null]));
}

fn cpus_come_from_the_socket_of_the_gpus(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::partitioned()));
    pbs.enable_stock_hook(&["memory"], true);
    pbs.set_up_gpufence();
    pbs.wait_for_vnode("n1[1]", "gpufence_group = .*n1/numa1");
    let sockets = [10, 10].map(|units| {
        let job = pbs.hold(&format!("-l select=1:ncpus=1:mem=100mb:ngpus={units}"));
        let socket = if pbs.job(&job)["exec_vnode"].as_str().unwrap().contains("n1[1]:") { 1 } else { 0 };
        assert!(gpus_of(&pbs, &job).chars().all(|gpu| usize::from(gpu >= '4') == socket));
        socket
    });
    assert_ne!(sockets[0], sockets[1]);
}
