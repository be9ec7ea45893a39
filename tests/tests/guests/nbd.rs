//! Linux on a drive that qemu-nbd serves.

use std::process::Command;

use jumpjack_tests::{NbdServer, output_of};
use serde_json::json;

use crate::with_guest;

const SCRIPT: &str = "
mount /dev/vda /mnt
for n in 1 2 3 4 5 6; do cat /bin/busybox >/mnt/$n; dd if=/mnt/$n of=/dev/null iflag=direct bs=1M; echo wrote=$n; done
rm /mnt/1; sync; fstrim /mnt && echo trimmed=yes
umount /mnt; echo 3 >/proc/sys/vm/drop_caches; mount /dev/vda /mnt
for n in 2 3 4 5 6; do cmp /bin/busybox /mnt/$n && echo same=$n; done
umount /mnt";

#[test]
fn a_file_system_on_qcow2_stays_whole_while_its_server_is_killed_and_restarted() {
    with_guest(|stage, guest| {
        let run = |words: &str| {
            output_of(
                Command::new("sh")
                    .args(["-c", words])
                    .current_dir(stage.local(".")),
            )
        };
        run("/sbin/mke2fs -q -t ext4 raw 32M && qemu-img convert -O qcow2 raw image");
        let mut server = NbdServer::start(&stage.local("image"), "--format qcow2 --discard unmap");
        let guest = guest.drive("disk", json!({"path_on_host": server.uri()}));
        let mut running = guest.script(SCRIPT).start();
        for text in ["wrote=1", "wrote=3"] {
            running.wait_for(text);
            server.restart();
        }
        let outcome = running.wait().finished();
        assert_eq!(outcome.values("same"), ["2", "3", "4", "5", "6"]);
        assert!(
            outcome.value("trimmed") == "yes" && outcome.log.contains("is back"),
            "{outcome}"
        );
        server.kill();
        run("qemu-img convert image after && /sbin/e2fsck -f -n after");
    });
}
