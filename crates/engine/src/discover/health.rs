//! Decides whether a GPU is unhealthy, and words the reason for an administrator.
//!
//! Only the GPU's present state counts. Corrected errors, lifetime totals and an application's own faults do
//! not. A reading that is missing or implausible is unknown, and never makes a GPU unhealthy.

use model::inventory::{Gpu, Outlook};

use super::nvml::HealthReport;
use super::pci::Device;
use crate::discover::tree::Tree;

/// The reason given for a GPU that no longer answers on the PCI bus.
pub const OFF_THE_BUS: &str = "it has fallen off the bus";
/// The reason given for a GPU that its driver wants to have reset.
pub const NEEDS_RESET: &str = "its driver asks for a GPU reset";

/// The labels of the sensors that measure the chip itself, the best first. MI300 and later have no `edge`.
const CHIP_SENSORS: [&str; 3] = ["junction", "pkg", "edge"];
/// No GPU has a temperature limit below this, so the limit of a cooler GPU need not be read.
const LOWEST_LIMIT_C: f64 = 70.0;

/// Records in `gpu` why it is unhealthy, if it is: the lasting `damage`, or else the overheating that `heat`
/// reports, which may pass.
fn record_health(gpu: &mut Gpu, damage: Option<String>, heat: impl FnOnce(&Gpu) -> Option<String>) {
    let found =
        damage.map(|reason| (reason, Outlook::Damaged)).or_else(|| Some((heat(gpu)?, Outlook::MayPass)));
    if let Some((reason, outlook)) = found {
        (gpu.unhealthy, gpu.outlook) = (Some(reason), outlook);
    }
}

/// Judges from NVML's errors what is wrong with a GPU that NVML did not describe. With no error it is not set up yet.
/// It is damaged if every error says that a GPU is off the bus or needs a reset, and otherwise it may recover.
pub fn outlook_of(errors: &[String]) -> Outlook {
    match errors {
        [] => Outlook::NeedsSetUp,
        _ if errors.iter().all(|error| [OFF_THE_BUS, NEEDS_RESET].contains(&error.as_str())) => {
            Outlook::Damaged
        }
        _ => Outlook::MayPass,
    }
}

/// Returns the temperature if a real sensor could have measured it, and `None` otherwise.
pub fn plausible(celsius: f64) -> Option<f64> {
    (-50.0..200.0).contains(&celsius).then_some(celsius)
}

/// Returns why a GPU is unhealthy if `celsius` has reached its temperature limit. `limit` is called only for
/// a hot GPU, and an implausibly low limit is ignored.
fn overheating(celsius: f64, limit: impl FnOnce() -> Option<f64>) -> Option<String> {
    let limit = (celsius >= LOWEST_LIMIT_C)
        .then(limit)?
        .filter(|limit| (LOWEST_LIMIT_C..=celsius).contains(limit))?;
    // The temperature is left out, so that the reason stays the same from one health check to the next.
    Some(format!("it is over its temperature limit of {limit:.0} C"))
}

/// Returns why a GPU is unhealthy if its `count` of uncorrectable memory errors is above zero.
fn memory_errors(count: u64) -> Option<String> {
    (count > 0).then(|| format!("it has had uncorrectable memory errors since its last reset ({count})"))
}

/// Whether `gpu` has vanished from sysfs or no longer answers on the PCI bus. This is quick enough for each launch, and
/// also works from inside a fence. A suspended GPU that sysfs lists counts as present, and so does one whose files
/// cannot be read.
pub fn is_lost(tree: &Tree, gpu: &Gpu) -> bool {
    let device = Device { vendor: gpu.vendor, folder: gpu.pci.sysfs(), parent: None };
    matches!(tree.text(&format!("{}/vendor", device.folder)), Ok(None)) || device.is_lost(tree)
}

/// Sets the health and temperature of an AMD or Intel GPU from sysfs. A suspended GPU is skipped, since
/// reading its sensors could wake it.
pub fn from_sysfs(tree: &Tree, device: &Device, gpu: &mut Gpu) {
    if device.is_asleep(tree) {
        return;
    }
    if device.is_off_the_bus(tree) {
        return record_health(gpu, Some(OFF_THE_BUS.to_owned()), |_| None);
    }
    let celsius = |sensor: &str, file: &str| {
        plausible(f64::from(tree.value::<i32>(&format!("{sensor}_{file}"))?) / 1000.0)
    };
    let sensor = chip_sensor(tree, device);
    gpu.temperature_c = sensor.as_ref().and_then(|sensor| celsius(sensor, "input"));
    let heat = |gpu: &Gpu| overheating(gpu.temperature_c?, || celsius(sensor.as_ref()?, "crit"));
    record_health(gpu, amd_memory_damage(tree, device), heat);
}

/// Finds the best sensor for the chip's temperature, and returns the common prefix of its files' paths, such
/// as `.../hwmon3/temp2`.
fn chip_sensor(tree: &Tree, device: &Device) -> Option<String> {
    let folder = format!("{}/hwmon", device.folder);
    let hwmon = format!("{folder}/{}", tree.names(&folder).ok()?.first()?);
    let label = |number| tree.value::<String>(&format!("{hwmon}/temp{number}_label"));
    let labelled = |wanted| [2, 1, 3].into_iter().find(|&number| label(number).as_deref() == Some(wanted));
    // i915 has one sensor, with no label.
    let number = CHIP_SENSORS.into_iter().find_map(labelled).or_else(|| label(1).is_none().then_some(1))?;
    Some(format!("{hwmon}/temp{number}"))
}

/// Returns why an AMD GPU's memory is damaged, if it has uncorrectable errors or a page that could not be
/// retired.
fn amd_memory_damage(tree: &Tree, device: &Device) -> Option<String> {
    let counts = tree.text(&format!("{}/ras/umc_err_count", device.folder)).ok()??;
    let uncorrectable = counts.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse().ok());
    uncorrectable.and_then(memory_errors).or_else(|| {
        // Each line ends in R for a retired page, P for a pending one, or F for a failure.
        let pages = tree.text(&format!("{}/ras/gpu_vram_bad_pages", device.folder)).ok()??;
        pages
            .lines()
            .any(|page| page.ends_with(": F"))
            .then(|| "a bad memory page could not be retired".to_owned())
    })
}

/// Sets the health of an NVIDIA GPU from NVML's `report`. The GPU's temperature must be set already.
pub fn from_nvml(tree: &Tree, device: &Device, report: &HealthReport, gpu: &mut Gpu) {
    let damage = device.is_lost(tree).then(|| OFF_THE_BUS.to_owned()).or_else(|| nvidia_damage(report));
    record_health(gpu, damage, |gpu| overheating(gpu.temperature_c?, || report.slowdown_c.map(f64::from)));
}

/// Returns the most serious damage that NVML's `report` shows, if it shows any.
fn nvidia_damage(report: &HealthReport) -> Option<String> {
    let reason = match *report {
        HealthReport { remap_failed: true, .. } => {
            "a bad memory row could not be remapped; the GPU needs replacing"
        }
        // These numbers are values of NVML's `nvmlDeviceGpuRecoveryAction_t`.
        HealthReport { recovery_action: Some(2), .. } => "its driver asks for a reboot of the node",
        HealthReport { recovery_action: Some(1 | 4), .. } => NEEDS_RESET,
        HealthReport { repair_pending: true, .. } => "it needs a GPU reset to take bad memory out of use",
        _ => return report.uncorrected_errors.and_then(memory_errors),
    };
    Some(reason.to_owned())
}
