//! Turns rules into the instructions of a BPF device filter.
//!
//! ```text
//! if it is no character device: allow
//! if root is exempt, asks for itself, and does not ask only to write: allow
//! for each guarded major:
//!     if the major differs: go to the next
//!     for each rising run of spared minors: if below it: deny; if within it: allow
//!     deny
//! allow
//! ```

use std::collections::BTreeSet;

use crate::grant::Rules;

/// The kernel's `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Hash)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subjects {
    All,
    AllButRoot,
}

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SET: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SKIP_IF_LESS: u8 = 0xa5;
const SKIP_IF_AT_MOST: u8 = 0xb5;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// A kernel function that returns the real user id and group id, as the host numbers them.
const CURRENT_UID_GID: u32 = 15;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
/// These four survive a call.
const KIND: u8 = 6;
const MAJOR: u8 = 7;
const MINOR: u8 = 8;
const REQUEST: u8 = 9;

/// The low half of the context's first word. The high half says what access is wanted.
const CHARACTER_DEVICE: u32 = 2;
const WRITE_ONLY: u32 = 4 << 16;

const DENY: [Instruction; 2] = [instruction(SET, RESULT, 0, 0, 0), instruction(EXIT, 0, 0, 0, 0)];
const ALLOW: [Instruction; 2] = [instruction(SET, RESULT, 0, 0, 1), instruction(EXIT, 0, 0, 0, 0)];

const fn instruction(opcode: u8, target: u8, source: u8, offset: i16, immediate: u32) -> Instruction {
    let registers =
        if cfg!(target_endian = "little") { (source << 4) | target } else { (target << 4) | source };
    Instruction { opcode, registers, offset, immediate }
}

fn skip(condition: u8, register: u8, value: u32, count: usize) -> Instruction {
    // The kernel rejects a jump to itself, so a program too long for its offsets fails to load.
    instruction(condition, register, 0, count.try_into().unwrap_or(-1), value)
}

pub fn compile(rules: &Rules, subjects: Subjects) -> Vec<Instruction> {
    let mut program = vec![
        instruction(LOAD_WORD, KIND, CONTEXT, 0, 0),
        instruction(LOAD_WORD, REQUEST, CONTEXT, 0, 0),
        instruction(LOAD_WORD, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_WORD, MINOR, CONTEXT, 8, 0),
        instruction(AND, KIND, 0, 0, 0xffff),
        skip(SKIP_IF_EQUAL, KIND, CHARACTER_DEVICE, ALLOW.len()),
    ];
    program.extend(ALLOW);
    if subjects == Subjects::AllButRoot {
        // A scheduler's daemon opens a job's input and output with only its effective user changed, which a
        // filter cannot see. PBS opens them only to write, and LSF has changed its real group by then.
        program.extend([
            skip(SKIP_IF_EQUAL, REQUEST, WRITE_ONLY | CHARACTER_DEVICE, 2 + ALLOW.len()),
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

fn verdict_by_minor(spared: &BTreeSet<u32>) -> Vec<Instruction> {
    let minors: Vec<u32> = spared.iter().copied().collect();
    let runs: Vec<_> = minors.chunk_by(|low, high| low + 1 == *high).collect();
    let mut verdict = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let later_tests = 2 * (runs.len() - index - 1);
        verdict.push(skip(SKIP_IF_LESS, MINOR, run[0], 1 + later_tests));
        verdict.push(skip(SKIP_IF_AT_MOST, MINOR, run[run.len() - 1], later_tests + DENY.len()));
    }
    verdict.extend(DENY);
    // The kernel rejects instructions that nothing leads to.
    if !runs.is_empty() {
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
    use crate::inventory::{DeviceNumber, GuardedMajor};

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
