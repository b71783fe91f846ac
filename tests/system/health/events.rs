//! The records of events, drains and damage, and the processes that have memory on a free GPU.

use serde_json::{Value, json};
use testbed::machine::{Machine, as_user};
use testbed::nodes;

use super::{nvidia, unit_names, verdicts};
use crate::manual;
use crate::suite::{Named, Site, assert_contains, named};

pub const IN_A_SANDBOX: &[Named<fn(&Site)>] = named![
    each_fault_and_return_is_recorded_once_and_outlasts_a_reboot,
    an_xid_is_recorded_once_with_the_job_that_it_has_ended,
    a_process_on_a_free_unit_is_named,
    a_corrupt_record_is_named_and_kept_until_the_manuals_steps_are_taken,
];

const CHECK: &str = "gpufence check --health >&2 || true";

/// Returns the kind, the GPU's name and the jobs of each event.
fn events(machine: &Machine, options: &str) -> Value {
    let report: Value =
        serde_json::from_str(&machine.ok(&format!("gpufence events --json {options}"))).unwrap();
    let events = report["events"].as_array().unwrap().iter();
    events.map(|event| json!([event["kind"], event["gpu"]["name"], event["jobs"]])).collect()
}

/// Starts a job that holds `unit`, and returns its id.
fn start_job(machine: &Machine, unit: &str) -> String {
    machine.ok(&format!(
        "rm -f /run/up; mkfifo /run/up; gpufence run --units {unit} sh -c 'echo >/run/up; exec sleep 1000' &>/dev/null & read </run/up; echo -n $!"
    ))
}

fn each_fault_and_return_is_recorded_once_and_outlasts_a_reboot(site: &Site) {
    let machine = site.machine(&nvidia::node_with(&["", ""]));
    assert_eq!(
        machine.ok("gpufence events"),
        "No event is recorded.\nA new fault is recorded at the next health check. To run one now, use `sudo gpufence check --health`.\n"
    );
    let job = start_job(&machine, "gpu1");
    machine.write("/run/listen.py", "import socket\ns = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\ns.bind('/dev/log')\nwhile True: print(s.recv(4096).decode(), flush=True)");
    machine.ok("python3 /run/listen.py >/run/syslog 2>&1 & until [[ -S /dev/log ]]; do sleep 0.02; done");
    let (hot, reboot) = ("echo health 0 0 0 0 0 93 >>/run/nvml/answers", "rm /run/gpufence/inventory.json");
    machine
        .ok(&format!("{hot}; for _ in 1 2 3 4; do {{ {CHECK}; }} & done; wait; {CHECK}; {reboot}; {CHECK}"));
    machine.ok(&format!("sed -i /^health/d /run/nvml/answers; {CHECK}; {CHECK}"));

    let held = [format!("run:{job}")];
    assert_eq!(events(&machine, ""), json!([["fault", "gpu1", held], ["return", "gpu1", held]]));
    let line = format!(
        "fault gpu1 (0000:11:00.0, GPU-at-11): it is over its temperature limit of 90 C [at 93 C]; used by run:{job}\n"
    );
    assert_contains(
        &machine.ok(&format!("rm -r /run/gpufence; {}", as_user("gpufence events"))),
        &format!("Z {line}"),
    );
    machine.wait_until("(($(wc -l </run/syslog) == 2))");
    assert_contains(&machine.ok("cat /run/syslog"), &line);
    assert_eq!(
        (events(&machine, &format!("--job {job}")), events(&machine, "--job 1")),
        (events(&machine, ""), json!([]))
    );
}

fn an_xid_is_recorded_once_with_the_job_that_it_has_ended(site: &Site) {
    let machine = site.machine(&nvidia::node_with(&["", ""]));
    let log = |record: u32, gpu: u32, text: &str| {
        format!(
            "printf '%s\\n' \"4,{record},$(cut -d. -f1 /proc/uptime)000000,-;NVRM: Xid (PCI:0000:1{gpu}:00): {text}\" >>/dev/kmsg"
        )
    };
    let of_application = "31, pid=7, name=$(printf '\\033[2J'), Ch 00000008, MMU Fault";
    let logs = [
        log(1, 0, of_application),
        log(2, 0, of_application),
        log(3, 1, "95, pid=7, name=a, Uncontained: FBHUB"),
    ];
    machine.write("/run/job", logs.join("\n"));
    // The kernel's two clocks since the boot can differ by a second's rounding.
    let job = machine.ok("gpufence run --units gpu1 sh -c '. /run/job; sleep 1' & wait $!; echo -n $!");
    machine.ok(&format!("{CHECK}; {CHECK}; rm /run/gpufence/inventory.json; {CHECK}"));
    assert_eq!(
        events(&machine, ""),
        json!([["warning", "gpu0", []], ["fault", "gpu1", [format!("run:{job}")]]])
    );
    assert_contains(&machine.ok("gpufence events"), "Xid 31, 2 times: pid=7, name= [2J, Ch");

    let found = verdicts(&machine.run("gpufence list --json").stdout);
    assert_eq!(found[0], "fine");
    assert_contains(
        &found[1],
        "waits for `gpufence resume gpu1`, after this fault: its driver has logged Xid 95",
    );
    machine.ok("gpufence resume gpu1; gpufence check --health");
    assert_eq!(
        machine
            .run(&format!("{}; gpufence check --health", log(4, 1, "79, GPU has fallen off the bus.")))
            .status,
        1
    );
}

fn a_process_on_a_free_unit_is_named(site: &Site) {
    // The GPUs are an MI210, an L40S, an MI210 and a T4.
    let machine = site.machine(&nodes::both_vendors());
    let pid = machine.ok("cp /bin/sleep \"/run/a'b;c\"; \"/run/a'b;c\" 1000 &>/dev/null & echo -n $!");
    let after = |script: &str| verdicts(&machine.ok(&format!("{script}; gpufence list --json")));
    let found = after(&format!(
        "echo {pid} >/tmp/uses-GPU-at-21; echo 999999 >/tmp/uses-GPU-at-81; cd /sys/class/kfd/kfd; mkdir -p proc/{pid}
        echo 0 >proc/{pid}/vram_$(cat topology/nodes/2/gpu_id); echo 4096 >proc/{pid}/vram_$(cat topology/nodes/3/gpu_id)"
    ));
    let named = |gpu| format!("warning: process {pid} (a?b?c) has memory on {gpu}, which no job holds");
    assert_eq!(found, [named("gpu0"), named("gpu1"), "fine".into(), "fine".into()]);
    start_job(&machine, "gpu0,gpu1");
    assert_eq!(after("true"), ["fine"; 4]);
}

fn a_corrupt_record_is_named_and_kept_until_the_manuals_steps_are_taken(site: &Site) {
    let machine = site.machine(&nvidia::node_with(&["", "", ""]));
    machine.ok("gpufence drain gpu2 --reason fan");
    let corrupt_and_look = |path: &str| {
        machine.write(path, "{");
        for command in ["gpufence list", "gpufence check", "gpufence resume gpu0"] {
            let output = machine.run(&format!("{command} 2>&1 | tr -s ' \\n' ' '")).stdout;
            assert_contains(&output, &format!("cannot read {path}"));
            assert_contains(&output, "restore that file, or delete it");
        }
        assert_eq!(unit_names(&machine.run("gpufence list --json").stdout), "");
        assert_contains(&crate::check::ids(&machine, ""), "gpu-unhealthy");
    };

    let damaged = "/var/lib/gpufence/damaged.json";
    corrupt_and_look(damaged);
    machine.ok(&format!(
        "echo \"4,1,$(cut -d. -f1 /proc/uptime)000000,-;NVRM: Xid (PCI:0000:11:00): 95, x\" >>/dev/kmsg; {CHECK}"
    ));
    assert_eq!(machine.ok(&format!("cat {damaged}")), "{");
    // The Xid could not be recorded, so it is read again once the file is gone.
    machine.ok(&format!("rm {damaged}; {CHECK}; {CHECK}"));
    assert_eq!(unit_names(&machine.run("gpufence list --json").stdout), "gpu0=0 ");

    corrupt_and_look("/var/lib/gpufence/drained.json");
    let refused = machine.run("gpufence drain gpu0 --reason noise");
    assert_eq!(refused.status, 2, "{refused:?}");
    assert_contains(&refused.stderr, "restore that file, or delete it");
    machine.ok(&manual::blocks("faults.md", "Recovering from a corrupt record", "sh").concat());
    assert_eq!(unit_names(&machine.run("gpufence list --json").stdout), "gpu0=0 ");
}
