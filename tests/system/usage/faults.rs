//! Whatever goes wrong with the drivers, the disk or the monitor, a job is not harmed and gets no wrong figure.

use serde_json::{Value, json};
use testbed::load;
use testbed::machine::Machine;

use super::{columns, json, loaded_node, start_job};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![a_reset_a_restart_and_a_full_disk_leave_marked_gaps];
pub const LONG: &[Named<fn(&Site)>] = named![
    a_table_that_is_cut_short_or_unknown_gives_no_load,
    a_hung_driver_costs_only_its_own_gpus_figures,
    a_job_that_ends_while_no_monitor_runs_is_marked,
    a_full_run_folder_and_a_lost_ledger_stop_nothing,
    nvml_is_unloaded_while_a_drained_gpu_is_vacant,
];

const TABLE: &str = "/sys/bus/pci/devices/0000:05:00.0/gpu_metrics";
const METRICS: &str = "/run/gpufence/monitor/gpufence.prom";

/// A job whose units have a steady load of 70% and 1 GiB in use, until it is told to end.
struct SteadyJob<'a> {
    machine: &'a Machine,
    units: &'a str,
    id: String,
}

impl<'a> SteadyJob<'a> {
    /// Returns once the monitor has measured it.
    fn start(machine: &'a Machine, units: &'a str, keys: &str) -> Self {
        machine.ok(&format!("set-load.sh 70 1024 {keys}"));
        let id = start_job(
            machine,
            units,
            &format!("until [[ -e /tmp/end-{units} ]]; do sleep 0.1; done; echo unharmed"),
        );
        let job = Self { machine, units, id };
        job.wait_for_samples();
        job
    }

    /// Waits until two more seconds of its first unit's load have been measured.
    fn wait_for_samples(&self) {
        let seconds = format!(
            "$(sed -n 's/^gpufence_job_measured.*hpc_job=\"{}\".* \\([0-9]*\\).*/\\1/p' {METRICS} | head -n1)",
            self.id
        );
        let before = self.machine.ok(&format!("echo $(({seconds} + 0))"));
        self.machine.wait_until(&format!("(({seconds} + 0 >= {} + 2))", before.trim()));
    }

    /// Lets it end, and asserts that it has run to its end.
    fn end(&self) {
        self.machine.ok(&format!("touch /tmp/end-{}", self.units));
        self.machine.wait_until(&format!("! ls /run/gpufence/jobs/run-{}-*", self.id));
        assert_eq!(self.machine.ok(&format!("cat /tmp/job-{}", self.units)), "unharmed\n");
    }

    /// Lets it end, and returns its report after asserting that the mean and the peak of each unit are right.
    #[track_caller]
    fn finish(&self) -> Value {
        self.end();
        let report = load::finished_report(self.machine, &self.id);
        for unit in report["units"].as_array().unwrap() {
            assert!((unit["mean_busy_percent"].as_f64().unwrap() - 70.0).abs() < 1.0, "{report:#}");
            assert_eq!(unit["peak_memory_bytes"], 1 << 30);
        }
        report
    }
}

/// Asserts that a unit has a gap of at least this many seconds, and so no total of its energy.
#[track_caller]
fn assert_gap(unit: &Value, seconds: f64) {
    assert!(unit["gap_seconds"].as_f64().unwrap() >= seconds && unit["energy_joules"].is_null(), "{unit:#}");
    assert!(unit["chart"]["busy_percent"].as_array().unwrap().contains(&Value::Null), "{unit:#}");
}

fn monitored_node(site: &Site) -> Machine {
    let machine = loaded_node(site);
    load::start_monitor(&machine);
    machine
}

fn a_reset_a_restart_and_a_full_disk_leave_marked_gaps(site: &Site) {
    let machine = loaded_node(site);
    machine.ok("mount --mkdir -t tmpfs -o size=16k,mode=755 tmpfs /var/lib/gpufence/usage; head -c 16k /dev/zero >/var/lib/gpufence/usage/full");
    load::start_monitor(&machine);
    assert_contains(&machine.run("gpufence monitor").stderr, "the monitor is running already");
    let job = SteadyJob::start(&machine, "gpu0p1,gpu1m0", "gpu0p1 MIG-big");
    machine.ok("daemon.sh stop amd-firmware");
    load::start_firmware(&machine);
    job.wait_for_samples();
    machine.ok("kill -9 $(</run/started-env); sleep 3");
    load::start_monitor(&machine);
    job.wait_for_samples();
    let report = job.finish();
    report["units"].as_array().unwrap().iter().for_each(|unit| assert_gap(unit, 3.0));
    let joules = report["units"][0]["measured_energy_joules"].as_f64().unwrap();
    let measured = report["units"][0]["held_seconds"].as_f64().unwrap()
        - report["units"][0]["gap_seconds"].as_f64().unwrap();
    assert!((joules / load::PARTITION_WATTS - measured).abs() < 1.5, "{report:#}");
    let text = machine.ok(&format!("gpufence usage {}", job.id));
    for part in ["at least", "? marks time that was not measured", "which the mean leaves out"] {
        assert_contains(&text, part);
    }

    let short = start_job(&machine, "gpu0p1", "sleep 0.5");
    let figures = columns(
        &load::finished_report(&machine, &short)["units"],
        &["mean_busy_percent", "peak_memory_bytes", "energy_joules"],
    );
    // On a very busy machine even this job lasts long enough for a sample.
    if json(&machine, &format!("gpufence usage --json {short}"))["held_seconds"].as_f64() < Some(1.0) {
        assert_eq!(figures, json!([[null, null, null]]));
        assert_contains(&machine.ok(&format!("gpufence usage {short}")), "gpu0p1 had no sample");
    }

    assert_eq!(machine.ok("grep -c 'No space left' /var/log/env.out"), "1\n");
    machine.ok("rm /var/lib/gpufence/usage/full");
    machine.wait_until("[[ -z $(ls /run/gpufence/usage) ]]");
    assert_eq!(load::finished_report(&machine, &job.id), report);
}

fn a_table_that_is_cut_short_or_unknown_gives_no_load(site: &Site) {
    let machine = monitored_node(site);
    let job = SteadyJob::start(&machine, "gpu0p1", "gpu0p1");
    machine.ok(&format!("kill -STOP $(</run/started-amd-firmware); sleep 0.1; cp {TABLE} /tmp/whole"));
    for damage in
        ["head -c 2000 /tmp/whole", "head -c 3 /tmp/whole; printf '\\x63'; tail -c +5 /tmp/whole", "true"]
    {
        machine.ok(&format!("({damage}) >{TABLE}; sleep 2"));
        let now = json(&machine, "gpufence usage --json");
        assert_eq!(columns(&now["units"], &["busy_percent", "memory_used_bytes"])[1], json!([null, 1 << 30]));
        machine.wait_until(&format!("! grep -q 'busy_ratio.unit=.gpu0' {METRICS}"));
    }
    machine.ok("kill -CONT $(</run/started-amd-firmware)");
    job.wait_for_samples();
    assert_gap(&job.finish()["units"][0], 5.0);
}

fn a_hung_driver_costs_only_its_own_gpus_figures(site: &Site) {
    let machine = monitored_node(site);
    let [on_amd, on_mig, beside] = [("gpu0p1", "gpu0p1"), ("gpu1m0", "MIG-big"), ("gpu2", "GPU-at-30")]
        .map(|(unit, key)| SteadyJob::start(&machine, unit, key));
    machine.ok("kill -STOP $(</run/started-amd-firmware); sleep 0.1");
    machine.hang_reads(TABLE);
    machine.ok("touch /tmp/hangs-GPU-at-20");
    machine.wait_until(&format!("! grep -q 'busy_ratio.unit=.gpu[01]' {METRICS}"));
    // Launches go on, and so does the command.
    machine.ok("gpufence run --units gpu0p2,gpu1m1 -- true; printf '[nvidia]\\ntimeout_seconds = 2\\n' >/tmp/quick.toml");
    let loads = columns(
        &json(&machine, "gpufence usage --json --config /tmp/quick.toml")["units"],
        &["name", "busy_percent"],
    );
    assert_eq!(
        [&loads[1], &loads[4], &loads[6]],
        [&json!(["gpu0p1", null]), &json!(["gpu1m0", null]), &json!(["gpu2", 70.0])]
    );
    beside.wait_for_samples();
    assert!(
        machine.ok("grep -l nvml-usag[e] /proc/[0-9]*/cmdline | wc -l").trim().parse::<u32>().unwrap() <= 2
    );
    machine.end_hangs();
    machine.ok("rm /tmp/hangs-GPU-at-20; kill -CONT $(</run/started-amd-firmware)");
    for job in [on_amd, on_mig] {
        job.wait_for_samples();
        assert_gap(&job.finish()["units"][0], 3.0);
    }
    let report = beside.finish();
    // Its counter of energy covers the seconds for which the monitor has waited for the others.
    let seconds = report["energy_joules"].as_f64().unwrap_or_default() / 300.0;
    assert!((seconds - report["held_seconds"].as_f64().unwrap()).abs() < 1.0, "{report:#}");
}

fn a_job_that_ends_while_no_monitor_runs_is_marked(site: &Site) {
    let machine = monitored_node(site);
    let job = SteadyJob::start(&machine, "gpu0p1", "gpu0p1");
    machine.ok("daemon.sh stop env; sleep 3");
    let report = json(&machine, &format!("gpufence usage --json {}", job.id));
    assert!(report["running"] == true && report["gap_seconds"].as_f64() >= Some(3.0), "{report:#}");
    job.end();
    for _ in ["without a monitor", "with the next"] {
        let report = load::finished_report(&machine, &job.id);
        assert_contains(&report["findings"].to_string(), "some of its time is missing");
        assert!(report["energy_joules"].is_null());
        if machine.run("daemon.sh check env").status != 0 {
            load::start_monitor(&machine);
        }
    }
    assert_eq!(
        machine.ok("ls /run/gpufence/usage /run/gpufence/dcgm-jobs | grep -c -e json -e '^[0-9]' || true"),
        "0\n"
    );
}

fn a_full_run_folder_and_a_lost_ledger_stop_nothing(site: &Site) {
    let machine = loaded_node(site);
    machine.ok("mount --mkdir -t tmpfs -o size=1m,mode=755 tmpfs /run/gpufence");
    load::start_monitor(&machine);
    let job = SteadyJob::start(&machine, "gpu0p1", "gpu0p1");
    machine.ok("mount -o remount,size=$(df -k --output=used /run/gpufence | tail -n1 | tr -d ' ')k /run/gpufence || true
        (while :; do head -c 4k /dev/zero || sleep 0.01; done >/run/gpufence/full 2>/dev/null & echo $! >/tmp/filler)");
    machine.wait_until(&format!("[[ ! -e {METRICS} ]] && sleep 2"));
    machine.ok("kill $(</tmp/filler); rm /run/gpufence/full; mount -o remount,size=1m /run/gpufence");
    job.wait_for_samples();
    assert_eq!(job.finish()["gap_seconds"], 0.0);

    machine.ok("rm -r /run/gpufence/jobs; sleep 1.5");
    SteadyJob::start(&machine, "gpu0p2", "gpu0p2").finish();
}

fn nvml_is_unloaded_while_a_drained_gpu_is_vacant(site: &Site) {
    let machine = monitored_node(site);
    let is_loaded = "grep -qs libnvidia-ml /proc/[0-9]*/maps";
    let job = SteadyJob::start(&machine, "gpu1m0", "MIG-big");
    machine.ok("gpufence drain gpu1 --reason test");
    job.wait_for_samples();
    machine.ok(is_loaded);
    assert_eq!(job.finish()["gap_seconds"], 0.0);
    machine.wait_until(&format!("! {is_loaded}"));
    machine.ok(&format!("for _ in {{1..30}}; do if {is_loaded}; then exit 1; fi; sleep 0.1; done"));

    // A job on another NVIDIA GPU is still measured, by an NVML that is loaded for each sample.
    let other = SteadyJob::start(&machine, "gpu2", "GPU-at-30");
    machine.wait_until(&format!("! {is_loaded}"));
    assert_eq!(other.finish()["gap_seconds"], 0.0);
    machine.ok("gpufence resume gpu1");
    machine.wait_until(&format!("grep -q 'busy_ratio.unit=.gpu1m0' {METRICS}"));
}
