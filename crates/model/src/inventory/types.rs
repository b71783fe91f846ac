//! Gives each unit a type name, such as `h100` or `mi300x_cpx`, by which jobs ask for it.
//!
//! The name depends only on the unit itself, so equal units have the same type on every node.

use super::{ComputeMode, MemoryMode};

/// A name is cut to this many words of this length, since a driver or a file can report any text.
const MAX_WORDS: usize = 8;
const MAX_WORD_LENGTH: usize = 16;

/// A model of AMD or Intel GPU. The type names of its units begin with its `name`.
#[derive(Debug)]
pub struct Model {
    pub name: String,
    /// The number of compute dies (AMD's XCCs, Intel's tiles), for models that can have several.
    pub dies: Option<u32>,
}

/// Returns the model of the AMD GPU with this PCI device id. The id is used because one model goes by several
/// product names.
///
/// `other_name` gives the name from the PCI id database or the driver. It is called only for an id that is
/// not in the table below.
pub fn amd_model(
    device_id: u16,
    memory_bytes: Option<u64>,
    other_name: impl FnOnce() -> Option<String>,
) -> Model {
    let (name, dies) = match device_id {
        0x6860 => ("mi25", None),
        0x738c | 0x738e => ("mi100", None),
        0x740f => ("mi210", None),
        0x740c => ("mi250", None),
        0x7408 => ("mi250x", None),
        0x74a0 => ("mi300a", Some(6)),
        0x74a1 | 0x74a9 | 0x74b5 | 0x74bd => ("mi300x", Some(8)),
        0x74a2 | 0x74a8 | 0x74b6 => ("mi308x", Some(4)),
        0x74a5 | 0x74b9 => ("mi325x", Some(8)),
        0x75a8 => ("mi350p", None),
        0x75a0 | 0x75b0 => ("mi350x", Some(8)),
        0x75a3 | 0x75b3 => ("mi355x", Some(8)),
        0x73a1 => ("pro_v620", None),
        0x15bf => ("phoenix", None),
        0x163f => ("vangogh", None),
        0x687f => return model_with_memory_size("vega_10", memory_bytes),
        0x66a1 => return model_with_memory_size("vega_20", memory_bytes),
        0x73bf => return model_with_memory_size("navi_21", memory_bytes),
        0x744c => return model_with_memory_size("navi_31", memory_bytes),
        _ => return unlisted_model("amd", device_id, memory_bytes, other_name()),
    };
    Model { name: name.to_owned(), dies }
}

/// Returns the model of the Intel GPU with this PCI device id. `other_name` gives the name from the PCI id
/// database, and is called only for an id that is not in the table below.
pub fn intel_model(device_id: u16, other_name: impl FnOnce() -> Option<String>) -> Model {
    let (name, tiles) = match device_id {
        0x0bd5 | 0x0bd6 => ("max_1550", 2),
        0x0bd7 | 0x0bd8 => ("max_1350", 2),
        0x0bd9..=0x0bdb => ("max_1100", 1),
        0x56c0 => ("flex_170", 1),
        0x56c1 => ("flex_140", 1),
        0x56a0 => ("arc_a770", 1),
        0x56a1 => ("arc_a750", 1),
        0x56a2 => ("arc_a580", 1),
        0x56a5 => ("arc_a380", 1),
        0x56a6 => ("arc_a310", 1),
        0xe20b => ("arc_b580", 1),
        _ => return unlisted_model("intel", device_id, None, other_name()),
    };
    Model { name: name.to_owned(), dies: Some(tiles) }
}

/// Names a model after its chip and, if known, its memory rounded to GiB, such as `navi_21_16gb`. Where
/// several products share a PCI id, the memory is how a job can tell them apart.
fn model_with_memory_size(chip: &str, memory_bytes: Option<u64>) -> Model {
    let size = memory_bytes.map(|bytes| format!("_{}gb", bytes.saturating_add(1 << 29) >> 30));
    Model { name: format!("{chip}{}", size.unwrap_or_default()), dies: None }
}

/// Derives a model from the product name of a GPU that our tables lack, or from its id if the name is
/// useless.
///
/// The PCI id database has names such as `Navi 31 [Radeon Pro W7900]`, which gives `pro_w7900`. Where it
/// lists several products, as in `Navi 21 [Radeon RX 6800/6900 XT]`, the chip and the memory size are used.
fn unlisted_model(vendor: &str, device_id: u16, memory_bytes: Option<u64>, name: Option<String>) -> Model {
    let name = name.unwrap_or_default();
    let (chip, products) = name.split_once('[').unwrap_or((&name, &name));
    let is_id_shared = products.contains('/');
    let mut name = words(if is_id_shared { chip } else { products }, |_| false);
    name.retain(|word| {
        !["amd", "intel", "radeon", "instinct", "data", "center", "gpu", "graphics", "oam"]
            .contains(&word.as_str())
    });
    match name.join("_") {
        name if !name.contains(char::is_alphabetic) => {
            Model { name: format!("{vendor}_{device_id:04x}"), dies: None }
        }
        name => model_with_memory_size(&name, memory_bytes.filter(|_| is_id_shared)),
    }
}

/// Returns the type of an AMD unit: its model followed by its partition modes, such as `mi300x_cpx_nps4`. SPX
/// and NPS1 are left out, because they divide nothing.
pub fn amd_type(
    model: &Model,
    compute_mode: Option<&ComputeMode>,
    memory_mode: Option<&MemoryMode>,
) -> String {
    let compute_mode = compute_mode.filter(|&mode| *mode != ComputeMode::Spx).map(ToString::to_string);
    let memory_mode = memory_mode.filter(|&mode| *mode != MemoryMode::Nps(1)).map(ToString::to_string);
    let modes = compute_mode.into_iter().chain(memory_mode);
    modes.fold(model.name.clone(), |name, mode| format!("{name}_{}", mode.to_ascii_lowercase()))
}

/// Returns the type of a whole NVIDIA GPU, such as `a100_40gb` for the product `NVIDIA A100-PCIE-40GB`. If the
/// product's name identifies no model, the type is `nvidia_` and the `device_id` in hexadecimal.
pub fn nvidia_type(product: &str, device_id: u16) -> String {
    nvidia_words(product, device_id).join("_")
}

/// Returns the type of a MIG instance: the GPU's model followed by the profile, such as `h200_1c.3g.71gb`.
///
/// `instance` is the MIG device's own name, such as `NVIDIA H200 MIG 1c.3g.71gb`. A profile cannot be
/// computed, so if that name has none, the memory size is used instead. Returns `None` if both are missing.
pub fn mig_type(product: &str, device_id: u16, instance: &str, memory_bytes: Option<u64>) -> Option<String> {
    let profile = match instance.rsplit_once("MIG ") {
        // The suffix `+me` adds the media engines and `-me` removes them, so the names must differ.
        Some((_, profile)) => words(&profile.replace('-', " no "), |c| c == '.').join("_"),
        None => format!("mig_{}mib", memory_bytes? >> 20),
    };
    let mut name = nvidia_words(product, device_id);
    name.retain(|word| !is_memory_size(word));
    name.push(profile);
    if !name.concat().contains(char::is_alphabetic) {
        name.insert(0, "mig".to_owned());
    }
    Some(name.join("_"))
}

/// Returns the words of an NVIDIA product name that distinguish it from other models. If the name identifies
/// no model, the words are `nvidia` and the PCI device id.
fn nvidia_words(product: &str, device_id: u16) -> Vec<String> {
    let mut name = words(product, |_| false);
    name.retain(|word| {
        let is_filler = ["nvidia", "tesla", "geforce", "generation", "edition"].contains(&word.as_str());
        !(is_filler || word.starts_with("sxm") || word.starts_with("hbm"))
    });
    let redundant_word = match name.first().map(String::as_str) {
        // For these models, the PCIe card has the same cores and memory as the SXM module.
        Some("p100" | "v100" | "v100s" | "a100" | "a800") => "pcie",
        Some("h100") => "80gb",
        // Drivers older than the card call it "Graphics Device".
        _ if name.first().is_none_or(|word| word == "graphics")
            || !name.concat().contains(char::is_alphabetic) =>
        {
            return vec!["nvidia".to_owned(), format!("{device_id:04x}")];
        }
        _ => return name,
    };
    name.retain(|word| word != redundant_word);
    name
}

/// Splits `text` into lowercase words, limited in number and length. A word consists of ASCII letters, digits
/// and the characters that `is_part_of_word` accepts.
fn words(text: &str, is_part_of_word: fn(char) -> bool) -> Vec<String> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !is_part_of_word(c))
        .filter(|word| !word.is_empty())
        .map(|word| word[..word.len().min(MAX_WORD_LENGTH)].to_ascii_lowercase())
        .take(MAX_WORDS)
        .collect()
}

/// Whether `word` is a memory size such as `80gb`.
fn is_memory_size(word: &str) -> bool {
    word.strip_suffix("gb").is_some_and(|number| number.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn nvidia_products_that_a_job_could_tell_apart_get_different_types() {
        for (product, expected) in [
            ("Tesla K80", "k80"),
            ("Tesla T4", "t4"),
            ("Tesla V100-SXM2-32GB", "v100_32gb"),
            ("A100-SXM4-40GB", "a100_40gb"),
            ("NVIDIA A100-PCIE-40GB", "a100_40gb"),
            ("NVIDIA A100 80GB PCIe", "a100_80gb"),
            ("NVIDIA L40S", "l40s"),
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA H100 PCIe", "h100_pcie"),
            ("NVIDIA H100 NVL", "h100_nvl"),
            ("NVIDIA H200", "h200"),
            ("NVIDIA B200", "b200"),
            ("NVIDIA GB300", "gb300"),
            ("NVIDIA RTX 6000 Ada Generation", "rtx_6000_ada"),
            ("Quadro RTX 6000", "quadro_rtx_6000"),
            ("NVIDIA Graphics Device", "nvidia_2184"),
            ("\u{1b}[", "nvidia_2184"),
        ] {
            assert_eq!(nvidia_type(product, 0x2184), expected);
        }
    }

    #[test]
    fn a_mig_type_is_the_model_and_the_profile() {
        for (product, suffix, expected) in [
            ("NVIDIA A100-SXM4-80GB", " MIG 1g.10gb", "a100_1g.10gb"),
            ("NVIDIA H200", " MIG 1c.3g.71gb", "h200_1c.3g.71gb"),
            ("NVIDIA H100 PCIe", " MIG 1g.10gb+me", "h100_pcie_1g.10gb_me"),
            ("NVIDIA B200", " MIG 1g.23gb-me", "b200_1g.23gb_no_me"),
            ("A100-SXM4-40GB", "", "a100_mig_4864mib"),
        ] {
            let name = mig_type(product, 0, &format!("{product}{suffix}"), Some(4864 << 20));
            assert_eq!(name.as_deref(), Some(expected));
        }
    }

    #[test]
    fn amd_modes_are_named_unless_they_divide_nothing() {
        let name =
            |id, compute, memory| amd_type(&amd_model(id, None, || None), Some(&compute), Some(&memory));
        assert_eq!(name(0x75a3, ComputeMode::Spx, MemoryMode::Nps(1)), "mi355x");
        assert_eq!(name(0x75a3, ComputeMode::Qpx, MemoryMode::Nps(1)), "mi355x_qpx");
        assert_eq!(name(0x74a1, ComputeMode::Cpx, MemoryMode::Nps(4)), "mi300x_cpx_nps4");
    }

    #[test]
    fn a_model_that_no_table_knows_is_named_after_the_database_or_its_driver() {
        for (name, expected) in [
            (Some("Navi 31 [Radeon Pro W7900]"), "pro_w7900"),
            (Some("Navi 48 [Radeon RX 9070/9070 XT]"), "navi_48_16gb"),
            (Some("AMD Instinct MI455X OAM"), "mi455x"),
            (Some("AMD Radeon Graphics"), "amd_0001"),
            (None, "amd_0001"),
        ] {
            assert_eq!(
                amd_model(1, Some((16 << 30) - (80 << 20)), || name.map(str::to_owned)).name,
                expected
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_name_gives_a_type_that_schedulers_take(name in "(NVIDIA|MIG |[0-9]+GB|[\\[/ .+-]|\\PC|[a-zA-Z0-9]{1,30})*", id: u16, bytes: u64) {
            let other_name = || Some(name.clone());
            let mig = mig_type(&name, id, &name, Some(bytes)).unwrap();
            for found in [nvidia_type(&name, id), mig, amd_model(id, Some(bytes), other_name).name, intel_model(id, other_name).name] {
                prop_assert!(found.contains(|c: char| c.is_ascii_lowercase()) && found.len() < 300, "{found}");
                prop_assert!(found.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_' | '.')), "{found}");
            }
        }
    }
}
