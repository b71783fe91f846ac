//! What jobs use up.

use std::collections::BTreeMap;

use crate::text::words::counted;

/// CPUs are counted in thousandths, as Kubernetes does.
pub const CPU: u64 = 1000;
pub const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    /// GPUs of any type, in Slurm and PBS.
    AnyGpu,
    /// A Slurm type, or an extended resource of Kubernetes.
    Gpu(String),
    Cpu,
    Memory,
    Other(String),
}

pub type Amounts = BTreeMap<Resource, u64>;

pub fn add(amounts: &mut Amounts, resource: Resource, amount: u64) {
    let sum = amounts.entry(resource).or_default();
    *sum = sum.saturating_add(amount);
}

impl Resource {
    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::AnyGpu | Self::Gpu(_))
    }

    /// That of a type or of a site's own resource.
    pub fn name(&self) -> Option<&str> {
        if let Self::Gpu(name) | Self::Other(name) = self { Some(name) } else { None }
    }

    /// Such as `2 CPUs` or `6 GiB of memory`.
    pub fn describe(&self, amount: u64) -> String {
        let is_size =
            |name: &str| ["mem", "storage", "hugepages", "scratch"].iter().any(|word| name.contains(word));
        match self {
            Self::AnyGpu => counted(amount, "GPU"),
            Self::Gpu(name) if name.contains('/') => format!("{amount} {name}"),
            Self::Gpu(name) => counted(amount, &format!("{name} GPU")),
            Self::Cpu => counted(amount as f64 / CPU as f64, "CPU"),
            Self::Memory => format!("{} of memory", size(amount)),
            Self::Other(name) if name == "pods" => counted(amount, "pod slot"),
            Self::Other(name) if is_size(name) => format!("{} of {name}", size(amount)),
            Self::Other(name) => format!("{amount} {name}"),
        }
    }
}

/// Leaves out the count of all GPUs where types say more.
pub fn telling<T>(mut items: Vec<T>, resource: impl Fn(&T) -> Option<&Resource>) -> Vec<T> {
    if items.iter().any(|item| matches!(resource(item), Some(Resource::Gpu(_)))) {
        items.retain(|item| resource(item) != Some(&Resource::AnyGpu));
    }
    items
}

pub fn describe_all(amounts: &Amounts) -> String {
    let wanted = amounts
        .iter()
        .filter(|(resource, amount)| **amount > 0 && **resource != Resource::Other("pods".into()));
    let wanted = telling(wanted.collect(), |(resource, _)| Some(resource));
    crate::text::words::all_of(wanted.into_iter().map(|(resource, &amount)| resource.describe(amount)))
}

fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let value = bytes as f64 / (1u64 << (10 * power)) as f64;
    format!("{} {}", (value * 100.0).round() / 100.0, ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// A decimal number times `factor / divisor`, rounded up.
pub fn scaled(number: &str, factor: u128, divisor: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let mut digits = whole.bytes().chain(fraction.bytes()).peekable();
    digits.peek()?;
    let value = digits.try_fold(0u128, |value, digit| {
        value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    })?;
    let divisor = divisor.checked_mul(10u128.checked_pow(fraction.len().try_into().ok()?)?)?;
    Some(value.checked_mul(factor)?.div_ceil(divisor).try_into().unwrap_or(u64::MAX))
}

/// Splits `1.5Gi` after the number.
pub fn split_unit(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}
