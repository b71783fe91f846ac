fn main() {
    // Slurm unloads plugins while it runs on; the logger and thread-local destructors must stay mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
