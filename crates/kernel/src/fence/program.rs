//! Compiles a fence's rules into a BPF device filter. The kernel runs it on each access to a device:
//!
//! ```text
//! if the device is not a character device: allow
//! if root is exempt, the real user and group are root, and the access is not write-only: allow
//! for each guarded major:
//!     if the device has another major: go to the next
//!     for each range of spared minors, lowest first: if the minor is below it: deny; if within it: allow
//!     deny
//! allow
//! ```

use std::collections::BTreeSet;

use model::grant::Rules;

/// One BPF instruction, laid out as the kernel's `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Hash)]
pub struct Instruction {
    opcode: u8,
    /// The numbers of the target and source registers, four bits each.
    registers: u8,
    offset: i16,
    immediate: u32,
}

/// Which processes a filter restricts.
#[derive(Clone, Copy, PartialEq)]
pub enum Subjects {
    All,
    AllButRoot,
}

// Opcodes. A skip compares a register with a constant, and jumps forward if its condition holds.
const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SET: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SKIP_IF_LESS: u8 = 0xa5;
const SKIP_IF_AT_MOST: u8 = 0xb5;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// The number of the kernel helper that returns the real user id and group id, as the host numbers them.
const CURRENT_UID_GID: u32 = 15;

// Registers. `CONTEXT` points to the kernel's description of the access.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
// These four registers keep their values across a call.
const DEVICE_TYPE: u8 = 6;
const MAJOR: u8 = 7;
const MINOR: u8 = 8;
const ACCESS_AND_TYPE: u8 = 9;

// The context's first word has the device type in its low half, and the requested access in its high half.
const CHARACTER_DEVICE: u32 = 2;
const WRITE_ONLY: u32 = 4 << 16;

// Each of these ends the program with its verdict.
const DENY: [Instruction; 2] = [instruction(SET, RESULT, 0, 0, 0), instruction(EXIT, 0, 0, 0, 0)];
const ALLOW: [Instruction; 2] = [instruction(SET, RESULT, 0, 0, 1), instruction(EXIT, 0, 0, 0, 0)];

/// Encodes one instruction. `target` and `source` are registers, and `immediate` is a constant operand.
const fn instruction(opcode: u8, target: u8, source: u8, offset: i16, immediate: u32) -> Instruction {
    let registers =
        if cfg!(target_endian = "little") { (source << 4) | target } else { (target << 4) | source };
    Instruction { opcode, registers, offset, immediate }
}

/// Returns an instruction that skips the next `count` instructions if `register` and `value` meet
/// `condition`.
fn skip(condition: u8, register: u8, value: u32, count: usize) -> Instruction {
    // If `count` is too large for an offset, this jumps to itself, and the kernel refuses to load the
    // program.
    instruction(condition, register, 0, count.try_into().unwrap_or(-1), value)
}

/// Returns the BPF program that enforces `rules` on `subjects`. The top of this file shows its logic.
pub fn compile(rules: &Rules, subjects: Subjects) -> Vec<Instruction> {
    let mut program = vec![
        instruction(LOAD_WORD, DEVICE_TYPE, CONTEXT, 0, 0),
        instruction(LOAD_WORD, ACCESS_AND_TYPE, CONTEXT, 0, 0),
        instruction(LOAD_WORD, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_WORD, MINOR, CONTEXT, 8, 0),
        instruction(AND, DEVICE_TYPE, 0, 0, 0xffff),
        skip(SKIP_IF_EQUAL, DEVICE_TYPE, CHARACTER_DEVICE, ALLOW.len()),
    ];
    program.extend(ALLOW);
    if subjects == Subjects::AllButRoot {
        // A scheduler's daemon opens a job's input and output with only its effective user changed, which a
        // filter cannot see. Those opens must not be exempt. One scheduler opens the files write-only, and
        // another has changed its real group by then, so the filter tests both.
        program.extend([
            skip(SKIP_IF_EQUAL, ACCESS_AND_TYPE, WRITE_ONLY | CHARACTER_DEVICE, 2 + ALLOW.len()),
            instruction(CALL, 0, 0, 0, CURRENT_UID_GID),
            skip(SKIP_UNLESS_EQUAL, RESULT, 0, ALLOW.len()),
        ]);
        program.extend(ALLOW);
    }
    for rule in &rules.0 {
        let verdict = verdict_by_minor(&rule.spared);
        program.push(skip(SKIP_UNLESS_EQUAL, MAJOR, rule.major, verdict.len()));
        program.extend(verdict);
    }
    program.extend(ALLOW);
    program
}

/// Returns instructions that allow the access if the device's minor is in `spared`, and deny it otherwise.
fn verdict_by_minor(spared: &BTreeSet<u32>) -> Vec<Instruction> {
    let minors: Vec<u32> = spared.iter().copied().collect();
    let ranges: Vec<_> = minors.chunk_by(|low, high| low + 1 == *high).collect();
    let mut verdict = Vec::new();
    for (index, range) in ranges.iter().enumerate() {
        // The first test jumps to `DENY` and the second to `ALLOW`, both past the later ranges' tests.
        let remaining_tests = 2 * (ranges.len() - index - 1);
        verdict.push(skip(SKIP_IF_LESS, MINOR, range[0], 1 + remaining_tests));
        verdict.push(skip(SKIP_IF_AT_MOST, MINOR, range[range.len() - 1], remaining_tests + DENY.len()));
    }
    verdict.extend(DENY);
    // The kernel rejects a program that has unreachable instructions.
    if !ranges.is_empty() {
        verdict.extend(ALLOW);
    }
    verdict
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, btree_set};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use model::inventory::{DeviceNumber, GuardedMajor};

    /// Runs `program` as the kernel would, and returns whether it allows the access that `context` describes.
    fn interpret(program: &[Instruction], context: [u32; 3], real_ids: u32) -> bool {
        let (mut registers, mut next) = ([0; 10], 0);
        loop {
            let Instruction { opcode, registers: pair, offset, immediate } = program[next];
            let target = usize::from(if cfg!(target_endian = "little") { pair & 0xf } else { pair >> 4 });
            let (value, offset) = (registers[target], offset as usize);
            next += 1;
            match opcode {
                LOAD_WORD => registers[target] = context[offset / 4],
                AND => registers[target] &= immediate,
                SET => registers[target] = immediate,
                SKIP_IF_EQUAL if value == immediate => next += offset,
                SKIP_UNLESS_EQUAL if value != immediate => next += offset,
                SKIP_IF_LESS if value < immediate => next += offset,
                SKIP_IF_AT_MOST if value <= immediate => next += offset,
                CALL => registers[0] = real_ids,
                EXIT => return registers[0] == 1,
                _ => {}
            }
        }
    }

    #[test]
    fn root_is_exempt_unless_it_opens_a_file_for_a_job() {
        let rules = Rules(vec![GuardedMajor { major: 195, spared: [].into(), reach: 255 }]);
        let program = compile(&rules, Subjects::AllButRoot);
        let opens =
            |access: u32, real_ids| interpret(&program, [access | CHARACTER_DEVICE, 195, 0], real_ids);
        let (read, read_write) = (2 << 16, 6 << 16);
        assert_eq!([opens(read, 0), opens(read_write, 0)], [true; 2]);
        assert_eq!([opens(WRITE_ONLY, 0), opens(read, 1000), opens(read_write, 1000)], [false; 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_program_gives_the_rules_verdict_on_every_device(majors in btree_map(0..6u32, btree_set(0..40u32, 0..30), 0..4)) {
            let rules = Rules(majors.into_iter().map(|(major, spared)| GuardedMajor { major, spared, reach: 40 }).collect());
            let program = compile(&rules, Subjects::All);
            let (read_write, block_device) = (6 << 16, 1);
            for major in 0..7 {
                for minor in (0..42).chain([0xfffff]) {
                    let expected = rules.allow(DeviceNumber { major, minor });
                    prop_assert_eq!(interpret(&program, [read_write | CHARACTER_DEVICE, major, minor], 0), expected);
                    prop_assert!(interpret(&program, [read_write | block_device, major, minor], 0));
                }
            }
        }
    }
}
