//! Type names. A type depends on the unit alone, so that it is the same on every node.

#[derive(Debug)]
pub struct AmdModel {
    pub name: String,
    /// Compute dies (XCCs), for models that can be partitioned.
    pub dies: Option<u32>,
}

/// Named by PCI device id, since one model goes by several product names.
pub fn amd_model(device_id: u16) -> AmdModel {
    let (name, dies) = match device_id {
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
        _ => return AmdModel { name: format!("amd_{device_id:04x}"), dies: None },
    };
    AmdModel { name: name.to_owned(), dies }
}

/// The modes in which a GPU is one undivided device add nothing to the name.
pub fn amd_type(model: &AmdModel, compute_mode: Option<&str>, memory_mode: Option<&str>) -> String {
    let modes =
        [compute_mode, memory_mode].into_iter().flatten().filter(|mode| !["SPX", "NPS1"].contains(mode));
    modes.fold(model.name.clone(), |name, mode| format!("{name}_{}", mode.to_ascii_lowercase()))
}

pub fn nvidia_type(product: &str, device_id: u16) -> String {
    nvidia_words(product, device_id).join("_")
}

/// `instance` is the MIG device's own name, such as `NVIDIA H200 MIG 1c.3g.71gb`. Profiles cannot
/// be computed, so where the driver names none the memory size stands in.
pub fn mig_type(product: &str, device_id: u16, instance: &str, memory_bytes: Option<u64>) -> Option<String> {
    let profile = match instance.rsplit_once("MIG ") {
        // `+me` adds the media engines and `-me` takes them away.
        Some((_, profile)) => words(&profile.replace('-', " no "), |c| c == '.').join("_"),
        None => format!("mig_{}mib", memory_bytes? >> 20),
    };
    let mut name = nvidia_words(product, device_id);
    name.retain(|word| !is_memory_size(word));
    name.push(profile);
    Some(name.join("_"))
}

fn nvidia_words(product: &str, device_id: u16) -> Vec<String> {
    let mut name = words(product, |_| false);
    name.retain(|word| {
        let is_filler = ["nvidia", "tesla", "geforce", "generation", "edition"].contains(&word.as_str());
        !(is_filler || word.starts_with("sxm") || word.starts_with("hbm"))
    });
    let implied = match name.first().map(String::as_str) {
        // Here the PCIe card has the same cores and memory as the module.
        Some("p100" | "v100" | "v100s" | "a100" | "a800") => "pcie",
        Some("h100") => "80gb",
        // Drivers older than the card call it "Graphics Device".
        None | Some("graphics") => return vec!["nvidia".to_owned(), format!("{device_id:04x}")],
        Some(_) => return name,
    };
    name.retain(|word| word != implied);
    name
}

fn words(text: &str, is_kept: fn(char) -> bool) -> Vec<String> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !is_kept(c))
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
        .collect()
}

fn is_memory_size(word: &str) -> bool {
    word.strip_suffix("gb").is_some_and(|number| number.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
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
        let name = |id, compute, memory| amd_type(&amd_model(id), compute, memory);
        assert_eq!(name(0x75a3, Some("SPX"), Some("NPS1")), "mi355x");
        assert_eq!(name(0x75a3, Some("QPX"), Some("NPS1")), "mi355x_qpx");
        assert_eq!(name(0x74a1, Some("CPX"), Some("NPS4")), "mi300x_cpx_nps4");
        assert_eq!(name(0x6860, None, None), "amd_6860");
    }
}
