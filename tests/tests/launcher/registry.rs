//! An image by name. The `image` crate's own tests cover the pull itself.

#[path = "../../../src/image/tests/pulling/registry.rs"]
mod server;

use server::Registry;

use crate::launch::CommandExt;
use crate::roots::{Cache, busybox_program};

#[test]
fn an_image_is_pulled_once_and_then_runs_without_its_registry() {
    let (mut registry, cache) = (Registry::start(), Cache::new());
    let shell = busybox_program();
    registry.script(&format!(
        "mkdir bin; cp {shell:?} bin/sh; image v1 bin note; push v1"
    ));
    let name = registry.name("v1");
    for _ in 0..2 {
        let mut run = cache.run();
        run.args(["--rootfs", &name]);
        let outcome = run.script("read -r line </note; echo $line").outcome();
        assert_eq!(outcome.expect_code(0).stdout, "in note\n");
        registry.stop();
    }
}
