//! A driver that breaks the rules of a queue, on each device.

use jumpjack_tests::{Transport, for_each_transport};

use crate::driver::*;
use crate::puppet::{Access, soon, with_puppet_on};
use crate::tracee::Tracee;

for_each_transport!(
    a_broken_chain_stops_its_device_until_a_reset,
    a_queue_of_a_bad_shape_stops_its_device_at_the_start,
    a_live_queue_keeps_its_size_and_its_place,
    a_block_request_of_a_wrong_length_place_or_direction_fails_and_changes_nothing,
    a_buffer_too_short_or_of_the_wrong_direction_stops_its_device,
    a_reset_waits_for_the_request_in_progress;
    long: resets_that_race_with_full_queues_do_no_harm
);

const RAM: u64 = 64 << 20;
const TABLE: u64 = SCRATCH + 0x1000;
const DATA: Descriptor = Descriptor(SCRATCH + 0x1_0000, 512, 0, 0);

fn a_broken_chain_stops_its_device_until_a_reset(transport: Transport) {
    let link = |next| Descriptor(SCRATCH, 64, NEXT, next);
    let indirect = |address, length| vec![Descriptor(address, length, INDIRECT, 0)];
    let buffer = |address, length| vec![Descriptor(address, length, 0, 0)];
    let chains = [
        vec![link(0)],
        vec![link(1), link(2), link(1)],
        vec![link(QUEUE_SIZE)],
        buffer(RAM, 64),
        buffer(RAM - 8, 64),
        buffer(0xc000_1000, 64),
        // Memory that is not plugged in, and pmem.
        buffer(4 << 30, 64),
        buffer(6 << 30, 64),
        buffer(u64::MAX - 8, 64),
        buffer(SCRATCH, u32::MAX),
        vec![Descriptor(SCRATCH, 64, WRITABLE | NEXT, 1), DATA],
        indirect(RAM, 16),
        indirect(TABLE, 15),
        indirect(TABLE, u32::MAX - 15),
        // One table that leads to itself, and one with a loop in it.
        indirect(TABLE, 16),
        indirect(TABLE + 16, 16),
    ];
    with_puppet_on(transport, |_, puppet| {
        puppet.store(TABLE, &table(&[indirect(TABLE, 16)[0], link(0)]));
        for kind in KINDS {
            let mut driver = Driver::start(puppet, kind);
            let queue = driver.requests();
            let bad_chains = chains.iter().map(|chain| (&chain[..], vec![0]));
            let bad_heads = [vec![QUEUE_SIZE], vec![0; usize::from(QUEUE_SIZE) + 1]];
            for (chain, heads) in bad_chains.chain(bad_heads.map(|heads| (&[DATA][..], heads))) {
                driver.restart();
                driver.describe(queue, chain);
                driver.offer(queue, heads);
                driver.await_stop();
                assert_eq!(driver.answered(queue), 0, "{kind:?}");
                driver.restart();
                driver.assert_works();
            }
        }
        let log = puppet.assert_well();
        assert!(log.contains("a buffer lies outside RAM"), "{log}");
    });
}

fn a_queue_of_a_bad_shape_stops_its_device_at_the_start(transport: Transport) {
    let [descriptors, available, used] = RING_ADDRESSES;
    let end = u32::try_from(RAM).unwrap();
    let shapes = [
        (QUEUE_LENGTH, 0),
        (QUEUE_LENGTH, 3),
        (QUEUE_LENGTH, 512),
        // PCI's register has only 16 bits.
        (
            QUEUE_LENGTH,
            if transport == Transport::Mmio {
                0x1_0002
            } else {
                0x8000
            },
        ),
        (descriptors, 0x40_0001),
        (descriptors, end - 16),
        (available, end),
        (used, end - 4),
        (used + 4, u32::MAX),
    ];
    with_puppet_on(transport, |_, puppet| {
        for kind in KINDS {
            let mut driver = Driver::start(puppet, kind);
            for (register, value) in shapes {
                puppet.run(&driver.set_up());
                puppet.run(&[driver.set(QUEUE_SELECT, 0), driver.set(register, value)]);
                driver.go();
                driver.await_stop();
            }
            driver.restart();
            driver.assert_works();
        }
        puppet.assert_well();
    });
}

fn a_live_queue_keeps_its_size_and_its_place(transport: Transport) {
    with_puppet_on(transport, |_, puppet| {
        for kind in KINDS {
            let mut driver = Driver::start(puppet, kind);
            puppet.run(&[driver.set(QUEUE_SELECT, driver.requests().into())]);
            for value in [0, 1, 2, 0x8000, 0xffff_fff0] {
                let registers = RING_ADDRESSES
                    .into_iter()
                    .chain([QUEUE_LENGTH, QUEUE_READY]);
                puppet.run(
                    &registers
                        .map(|at| driver.set(at, value))
                        .collect::<Vec<_>>(),
                );
                driver.assert_works();
            }
        }
        puppet.assert_well();
    });
}

fn a_block_request_of_a_wrong_length_place_or_direction_fails_and_changes_nothing(
    transport: Transport,
) {
    const READ: u32 = 0;
    const WRITE: u32 = 1;
    let sized = |length, flags| Descriptor(DATA.0, length, flags, 0);
    let requests = [
        (READ, 0, DATA),
        (WRITE, 0, sized(512, WRITABLE)),
        (WRITE, 0, sized(511, 0)),
        (WRITE, 2047, sized(1024, 0)),
        (WRITE, 1 << 55, DATA),
        (READ, u64::MAX, sized(512, WRITABLE)),
        (u32::MAX, 0, DATA),
    ];
    with_puppet_on(transport, |stage, puppet| {
        let mut driver = Driver::start(puppet, Kind::Block);
        puppet.store(DATA.0, &[7; 1024]);
        for (kind, sector, data) in requests {
            let status = driver.block_request(kind, sector, data);
            driver.offer(0, [0]);
            driver.await_answers(0);
            assert!(
                matches!(puppet.load(status, 1)[0], 1 | 2),
                "{kind} {sector}"
            );
        }
        assert!(std::fs::read(stage.path("disk")).unwrap() == vec![0; 1 << 20]);
        assert_eq!(puppet.load(DATA.0, 1024), [7; 1024]);
        driver.assert_works();
    });
}

fn a_buffer_too_short_or_of_the_wrong_direction_stops_its_device(transport: Transport) {
    let cases = [
        (Kind::Block, Descriptor(SCRATCH, 15, 0, 0)),
        (Kind::Block, DATA),
        (Kind::Vsock, Descriptor(SCRATCH, 43, 0, 0)),
        (Kind::Vsock, Descriptor(SCRATCH, 44, WRITABLE, 0)),
        (Kind::Entropy, DATA),
        (Kind::Pmem, DATA),
        (Kind::Memory, DATA),
        (Kind::Balloon, Descriptor(SCRATCH, 4 << 20, 0, 0)),
    ];
    with_puppet_on(transport, |_, puppet| {
        for (kind, buffer) in cases {
            let mut driver = Driver::start(puppet, kind);
            driver.describe(driver.requests(), &[buffer]);
            driver.offer(driver.requests(), [0]);
            driver.await_stop();
        }
        assert_eq!(puppet.monitor.metric("/block/event_fails"), 2);
        puppet.assert_well();
    });
}

/// Once a reset has returned, the driver uses its buffers for other things.
fn a_reset_waits_for_the_request_in_progress(transport: Transport) {
    with_puppet_on(transport, |_, puppet| {
        let mut driver = Driver::start(puppet, Kind::Block);
        let mut thread = Tracee::thread(&puppet.monitor, "block root");
        puppet.store(DATA.0, b"unread");
        let status = driver.block_request(0, 0, Descriptor(DATA.0, 512, WRITABLE, 0));
        driver.offer(0, [0, 0, 0]);
        thread.run_to_call(libc::SYS_preadv2);

        puppet.begin(&[driver.set(STATUS, 0)]);
        let vcpu = Tracee::id_of(&puppet.monitor, "vcpu");
        soon("the vCPU waits", || {
            jumpjack_tests::status_field(vcpu, "State").starts_with('S')
        });
        assert!(!puppet.is_done() && puppet.load(status, 1) == [0xff]);
        assert_eq!(puppet.load(DATA.0, 6), b"unread");
        drop(thread);
        soon("the reset is done", || puppet.is_done());
        // The data has arrived, and a driver that has been reset gets no answer.
        assert_ne!(puppet.load(DATA.0, 6), b"unread");
        assert_eq!(puppet.load(status, 1), [0xff]);
        driver.restart();
        driver.assert_works();
    });
}

fn resets_that_race_with_full_queues_do_no_harm(transport: Transport) {
    with_puppet_on(transport, |_, puppet| {
        for kind in KINDS {
            let mut driver = Driver::start(puppet, kind);
            for delay in 1..=20 {
                driver.assert_works();
                let [publish, notify] = driver.stage(driver.requests(), [0; 255]);
                let dawdle = Access::Read.repeated(delay * delay, driver.register(STATUS), 0);
                puppet.run(&[publish, notify, dawdle, driver.set(STATUS, 0)]);
                driver.restart();
            }
        }
        puppet.assert_well();
    });
}
