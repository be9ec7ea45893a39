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
    let start = |pull| {
        let mut run = cache.run();
        run.args(["--rootfs", &name, "--pull", pull]);
        run.script("read -r line </note; echo $line").launch()
    };
    start("never")
        .finish()
        .expect_code(125)
        .expect_stderr(&["--pull"]);
    // The image is settled before the boot, so there is no need to wait for that.
    start("missing").await_hypervisor();
    registry.stop();
    start("always")
        .finish()
        .expect_code(125)
        .expect_stderr(&[&registry.host]);
    assert_eq!(start("missing").finish().expect_code(0).stdout, "in note\n");
}
