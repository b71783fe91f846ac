//! Takes samples, in milliseconds.

use serde_json::Value;
use testbed::machine::Machine;

/// Takes turns, so that whatever else the machine does falls on both alike.
pub fn alternate<const N: usize>(rounds: u32, contenders: [&dyn Fn() -> Vec<f64>; N]) -> [f64; N] {
    let mut samples = contenders.map(|_| Vec::new());
    for _ in 0..rounds {
        samples.iter_mut().zip(contenders).for_each(|(samples, contender)| samples.extend(contender()));
    }
    samples.map(middle_mean)
}

pub fn hyperfine(command: &str, runs: u32) -> String {
    format!(
        "hyperfine --shell=none --style=none --warmup=1 --runs={runs} --export-json=/tmp/times-$UID '{command}'; cat /tmp/times-$UID"
    )
}

pub fn times(machine: &Machine, command: &str, runs: u32) -> Vec<f64> {
    parse_times(&machine.ok(&hyperfine(command, runs)))
}

pub fn parse_times(json: &str) -> Vec<f64> {
    let report: Value = serde_json::from_str(json).unwrap();
    report["results"][0]["times"]
        .as_array()
        .unwrap()
        .iter()
        .map(|seconds| 1000.0 * seconds.as_f64().unwrap())
        .collect()
}

/// The mean of the middle half. Slurm's times come in steps of the kernel's tick, between which a median jumps.
pub fn middle_mean(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    let middle = &samples[samples.len() / 4..samples.len() - samples.len() / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}
