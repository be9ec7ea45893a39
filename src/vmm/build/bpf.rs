//! Compiling a filter into short BPF.
//!
//! As Linux installs a filter it translates it, and runs it for every system call's number. For
//! seccompiler's programs, which try each call in turn, that takes longer than the rest of a start
//! that was prepared ahead. These search a tree, and a test holds them against seccompiler's.

use std::collections::BTreeMap;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, SECCOMP_RET_ALLOW,
    SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP,
};
use serde_json::{Value, json};

const X86_64: u32 = 0xc000_003e;
// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;
/// So few calls are tried in turn.
const LEAF: usize = 4;

/// The low half of an argument, and the bits of it that count.
#[derive(Clone, Copy, PartialEq)]
struct Operand {
    index: u32,
    mask: u32,
}

/// Allows a call if each operand has its value.
type Rule = Vec<(Operand, u32)>;

/// How far an instruction is from the program's end.
type Label = usize;

/// Written from its end, so that every jump's target is known.
struct Program(Vec<u64>);

const TRAP: Label = 1;
const ALLOW: Label = 2;

/// For one thread's entry in the policy. An instruction is a `sock_filter` as one word.
pub fn compile(filter: &Value) -> Vec<u64> {
    let mut calls = BTreeMap::<u32, Vec<Rule>>::new();
    for rule in filter["filter"].as_array().expect("it is a list") {
        let checks = rule["args"].as_array().into_iter().flatten().map(check);
        calls
            .entry(number(&rule["syscall"]))
            .or_default()
            .push(checks.collect());
    }
    let mut program = Program(Vec::new());
    for action in [SECCOMP_RET_TRAP, SECCOMP_RET_ALLOW] {
        program.put(BPF_RET, action, [0, 0]);
    }
    let calls: Vec<_> = (calls
        .iter()
        .map(|(&number, rules)| (number, program.any_of(rules))))
    .collect();
    program.search(&calls);
    let native = program.put(BPF_LD | BPF_ABS, NUMBER, [0, 0]);
    let foreign = program.put(BPF_RET, SECCOMP_RET_KILL_PROCESS, [0, 0]);
    program.jump(BPF_JEQ, X86_64, [native, foreign]);
    program.put(BPF_LD | BPF_ABS, ARCHITECTURE, [0, 0]);
    program.0.into_iter().rev().collect()
}

fn check(check: &Value) -> (Operand, u32) {
    let word = |value: &Value| {
        value
            .as_u64()
            .and_then(|it| it.try_into().ok())
            .expect("a word")
    };
    assert_eq!(check["type"], "dword");
    let mask = if check["op"] == "eq" {
        u32::MAX
    } else {
        word(&check["op"]["masked_eq"])
    };
    let index = word(&check["index"]);
    (Operand { index, mask }, word(&check["val"]) & mask)
}

/// seccompiler keeps its table of names to itself, but a filter of one call compares with the number.
fn number(name: &Value) -> u32 {
    let filter =
        json!({"default_action": "trap", "filter_action": "allow", "filter": [{"syscall": name}]});
    let source = json!({"one": filter}).to_string();
    let compiled =
        seccompiler::compile_from_json(source.as_bytes(), seccompiler::TargetArch::x86_64);
    let program = &compiled.expect("the call is known")["one"];
    let is_comparison = |it: &&seccompiler::sock_filter| u32::from(it.code) == BPF_JMP | BPF_JEQ;
    program.iter().rfind(is_comparison).expect("it compares").k
}

impl Program {
    fn put(&mut self, code: u32, constant: u32, [yes, no]: [u8; 2]) -> Label {
        let [code, yes, no, constant] = [code, yes.into(), no.into(), constant].map(u64::from);
        self.0.push(code | yes << 16 | no << 24 | constant << 32);
        self.0.len()
    }

    fn jump(&mut self, comparison: u32, constant: u32, targets: [Label; 2]) -> Label {
        let skipped = targets.map(|target| u8::try_from(self.0.len() - target));
        let skipped = skipped.map(|it| it.expect("a filter has at most 255 instructions"));
        self.put(BPF_JMP | comparison, constant, skipped)
    }

    fn load(&mut self, Operand { index, mask }: Operand) -> Label {
        if mask != u32::MAX {
            self.put(BPF_ALU | BPF_AND, mask, [0, 0]);
        }
        self.put(BPF_LD | BPF_ABS, ARGUMENTS + 8 * index, [0, 0])
    }

    fn any_of(&mut self, rules: &[Rule]) -> Label {
        if rules.iter().any(Vec::is_empty) {
            return ALLOW;
        }
        let shares_load = |one: &Rule, next: &Rule| matches!((&one[..], &next[..]), ([(one, _)], [(next, _)]) if one == next);
        let mut otherwise = TRAP;
        for group in rules.chunk_by(shares_load).rev() {
            otherwise = match group {
                [rule] => rule.iter().rfold(ALLOW, |then, &(operand, value)| {
                    self.jump(BPF_JEQ, value, [then, otherwise]);
                    self.load(operand)
                }),
                _ => {
                    let compare = |no, rule: &Rule| self.jump(BPF_JEQ, rule[0].1, [ALLOW, no]);
                    group.iter().rfold(otherwise, compare);
                    self.load(group[0][0].0)
                }
            };
        }
        otherwise
    }

    /// `calls` ascend by number.
    fn search(&mut self, calls: &[(u32, Label)]) -> Label {
        if calls.len() <= LEAF {
            let compare = |no, &(number, yes): &(u32, Label)| self.jump(BPF_JEQ, number, [yes, no]);
            return calls.iter().rfold(TRAP, compare);
        }
        let (low, high) = calls.split_at(calls.len() / 2);
        let targets = [self.search(high), self.search(low)];
        self.jump(BPF_JGE, high[0].0, targets)
    }
}
