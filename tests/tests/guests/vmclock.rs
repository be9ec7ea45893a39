//! VMClock, which tells a guest's programs that they are in a clone. Linux has it whole from 7.0 on.

use jumpjack_tests::{Guest, Stage, Vm, kernel_of, with_kvm};

#[test]
fn each_restore_moves_the_counters_on_and_wakes_a_program_that_polls() {
    let set_up = |stage: &Stage| {
        stage.link("kernel", kernel_of("debug", "7.3"));
        stage.link("probe", env!("CARGO_BIN_EXE_probe"));
    };
    with_kvm(set_up, |stage| {
        let mut vm = Vm::boot(Guest::new(stage, "kernel").machine("mem_size_mib", 128));
        for generation in 0..2 {
            vm.shell.begin("/probe vmclock /ready");
            crate::ways::in_guest_soon(&vm, "rm /ready");
            vm = vm.moved();
            let next = generation + 1;
            assert_eq!(
                vm.shell.result(),
                format!("{generation} {generation}\n{next} {next}")
            );
        }
    });
}
