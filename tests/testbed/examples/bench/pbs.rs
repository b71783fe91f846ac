//! From `qrun` to user code, against PBS's own hook with only its `devices` section on.

use std::path::Path;

use testbed::machine::{Cgroups, Machine, Platform, as_user};
use testbed::nodes;
use testbed::pbs::{self, Complex};
use testbed::supplies::Root;

use crate::timing::alternate;

/// Answers at once for the four K80, so a real one's time would come on top of the stock hook's.
const NVIDIA_SMI: &str = r#"#!/bin/sh
echo '<nvidia_smi_log>'
for n in 0 1 2 3; do
    echo "<gpu id='00000000:1$n:00.0'><minor_number>$n</minor_number><uuid>GPU-at-1$n</uuid></gpu>"
done
echo '</nvidia_smi_log>'
"#;

pub fn run(_: &Platform, payload: &Path) {
    let platform = |cgroups| Platform { root: Root::Host, cgroups, in_guest: false };
    if pbs::installation().is_none() || platform(Cgroups::Hybrid).obstacle().is_some() {
        return println!("PBS is skipped: it must be installed, and both cgroup versions mounted.");
    }
    let machine = |cgroups, node| Machine::start(&platform(cgroups), payload, &node);
    let [bare, empty, stock] = [(); 3].map(|()| Complex::stock(machine(Cgroups::V1, nodes::four_k80())));
    empty.ok("echo 'import pbs' >/tmp/empty.py
        qmgr -c 'create hook empty event=execjob_launch'
        qmgr -c 'import hook empty application/x-python default /tmp/empty.py'");
    stock.write("/run/bin/nvidia-smi", NVIDIA_SMI);
    stock.ok("chmod +x /run/bin/*");
    stock.qmgr("create resource ngpus type=long, flag=nh");
    stock.enable_stock_hook(&["devices"], false);
    stock.wait_for_vnode("n1", "available.ngpus = 4");
    let ours = |cgroups, node| {
        let complex = Complex::start(machine(cgroups, node));
        complex.qmgr("set hook gpufence event -= exechost_periodic");
        complex
    };
    let cpx = || nodes::mi355x("CPX", "NPS1", 8);
    let ours = [
        ours(Cgroups::V1, nodes::four_k80()),
        ours(Cgroups::V2, nodes::four_k80()),
        ours(Cgroups::V1, cpx()),
        ours(Cgroups::V2, cpx()),
    ];

    let (whole, partition) = ("+n1[gpu1]:ngpus=1", "+n1[gpu1p1]:ngpus=1");
    let times = alternate(
        21,
        [
            &|| launch(&stock, ":ngpus=1"),
            &|| launch(&bare, ""),
            &|| launch(&empty, ""),
            &|| launch(&ours[0], whole),
            &|| launch(&ours[1], whole),
            &|| launch(&ours[2], partition),
            &|| launch(&ours[3], partition),
        ],
    );
    println!("{:<40}{:>10}{:>14}", "qrun to user code", "", "times faster");
    let names = [
        "stock hook, 4 NVIDIA GPUs, v1",
        "no hook",
        "an empty launch hook",
        "gpufence, 4 NVIDIA GPUs, v1",
        "gpufence, 4 NVIDIA GPUs, v2",
        "gpufence, 64 AMD partitions, v1",
        "gpufence, 64 AMD partitions, v2",
    ];
    for (name, time) in names.iter().zip(times) {
        println!("{name:<40}{time:>10.1}{:>14.1}", times[0] / time);
    }
}

fn launch(pbs: &Complex, gpu: &str) -> Vec<f64> {
    pbs.qmgr("set server scheduling=false");
    let select = if gpu.is_empty() { "" } else { "-l select=1:ncpus=1:ngpus=1" };
    let job = pbs.ok(&as_user(&format!("cd /tmp/home; qsub -f -koe -N clock {select} -- /bin/date +%s.%N")));
    let job = job.trim();
    let start = pbs.ok(&format!("echo $EPOCHREALTIME; qrun -H '(n1:ncpus=1{gpu})' {job}; sleep 0.5"));
    pbs.finish(job);
    let seconds = |text: String| text.trim().parse::<f64>().unwrap();
    vec![1000.0 * (seconds(pbs.ok("cat /tmp/home/clock.o*; rm /tmp/home/clock.*")) - seconds(start))]
}
