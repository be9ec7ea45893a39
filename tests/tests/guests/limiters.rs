//! Limiters slow a device down and lose nothing. Times have lower bounds only.

use std::convert::identity;
use std::time::{Duration, Instant};

use jumpjack_tests::payload::LENGTH;
use jumpjack_tests::{HOST_ADDRESS, Vm};
use serde_json::{Value, json};

use crate::ways::{Stream, read_source, with_drives, with_payload_drive, write_sink};
use crate::{with_guest, with_networked_guest};

/// A bucket's size, as a part of all that is to pass.
const PARTS: u32 = 20;
const REFILL_TIME: Duration = Duration::from_millis(500);

fn bucket_for(total: usize) -> Value {
    json!({"size": total / PARTS as usize, "refill_time": REFILL_TIME.as_millis()})
}

/// Asserts that `work` takes as long as a bucket of [`bucket_for`] needs, and that `counter` tells of it.
fn assert_limited<'a>(vm: Vm<'a>, counter: &str, work: impl FnOnce(Vm<'a>) -> Vm<'a>) -> Vm<'a> {
    let (events, started) = (vm.metric(counter), Instant::now());
    let vm = work(vm);
    // The bucket starts full.
    assert!(started.elapsed() >= REFILL_TIME * (PARTS - 1));
    assert!(vm.metric(counter) > events, "{counter} did not rise");
    vm
}

#[test]
fn block_carries_the_payload_under_a_limiter_that_was_put_or_patched() {
    with_guest(|stage, guest| {
        let limiter = json!({"bandwidth": bucket_for(LENGTH)});
        let mut guest = with_drives(stage, guest);
        guest.config["drives"][0]["rate_limiter"] = limiter.clone();
        let vm = Vm::boot(guest);
        let request = json!({"drive_id": "sink", "rate_limiter": limiter});
        vm.api.patch("/drives/sink", request).done();

        let counter = |drive| format!("/block_{drive}/rate_limiter_throttled_events");
        let vm = assert_limited(vm, &counter("source"), |vm| read_source(vm, identity));
        assert_limited(vm, &counter("sink"), |vm| write_sink(stage, vm, identity));
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn net_carries_the_payload_under_a_limiter_that_was_put_or_patched() {
    with_networked_guest(|_, mut guest| {
        let limiter = json!({"bandwidth": bucket_for(LENGTH)});
        guest.config["network-interfaces"][0]["rx_rate_limiter"] = limiter.clone();
        let vm = Vm::boot(guest);
        vm.shell.join_network();
        let request = json!({"iface_id": "eth0", "tx_rate_limiter": limiter});
        vm.api.patch("/network-interfaces/eth0", request).done();

        let vm = Stream::Tcp.send_to_guest(vm, identity);
        let mut vm = Stream::Tcp.receive_from_guest(vm, identity);

        // An emulated host can be slower than those limits unaided. These frames of 1000 bytes would
        // take it a moment. There is one more than 100, since a received frame is paid for afterwards.
        let ping = format!("ping -A -c 101 -s 958 {HOST_ADDRESS} | grep -c 'bytes from'");
        for way in ["rx", "tx"] {
            let limit = |vm: &Vm, bucket: Value| {
                let limiter = json!({"bandwidth": bucket});
                let request = json!({"iface_id": "eth0", format!("{way}_rate_limiter"): limiter});
                vm.api.patch("/network-interfaces/eth0", request).done();
            };
            limit(&vm, bucket_for(100 * 1000));
            vm = assert_limited(vm, &format!("/net/{way}_rate_limiter_throttled"), |vm| {
                assert_eq!(vm.shell.run(&ping), "101");
                vm
            });
            limit(&vm, json!({"size": 0, "refill_time": 0}));
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_limit_on_operations_survives_a_snapshot_and_a_patch_lifts_it() {
    const COUNTER: &str = "/block/rate_limiter_throttled_events";
    fn read_100_times(vm: Vm) -> Vm {
        // With smaller blocks, BusyBox falls back on the page cache.
        vm.shell
            .run("dd if=/dev/vda of=/dev/null bs=8k count=100 iflag=direct");
        vm
    }
    with_guest(|stage, guest| {
        let mut guest = with_payload_drive(stage, guest, "disk", 1 << 20);
        guest.config["drives"][0]["rate_limiter"] = json!({"ops": bucket_for(100)});
        let vm = assert_limited(Vm::boot(guest).moved(), COUNTER, read_100_times);

        let none = json!({"ops": {"size": 0, "refill_time": 0}});
        vm.api
            .patch(
                "/drives/disk",
                json!({"drive_id": "disk", "rate_limiter": none}),
            )
            .done();
        let events = vm.metric(COUNTER);
        assert_eq!(read_100_times(vm).metric(COUNTER), events);
    });
}

#[test]
fn the_entropy_device_gives_random_bytes_at_its_limiters_pace() {
    const COUNT: usize = 8000;
    with_guest(|_, guest| {
        let limiter = json!({"bandwidth": bucket_for(COUNT)});
        let vm = Vm::boot(guest.with("entropy", json!({"rate_limiter": limiter})));
        let source = vm.shell.run("cat /sys/class/misc/hw_random/rng_current");
        assert_eq!(source, "virtio_rng.0");

        // With more than the driver may have fetched ahead.
        let read = format!("head -c {} /dev/hwrng >/bytes", COUNT + 256);
        let vm = assert_limited(vm, "/entropy/entropy_rate_limiter_throttled", |vm| {
            vm.shell.run(&read);
            vm
        });
        assert!(vm.metric("/entropy/entropy_bytes") >= COUNT);
        assert!(vm.shell.number("gzip </bytes | wc -c") >= COUNT as f64);
    });
}
