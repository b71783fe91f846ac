//! The program that libFuzzer drives. Clippy skips it, so all other code belongs in the library.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz::run_chosen_target(input));
