//! A disk that never answers freezes neither the guest's vCPUs nor the monitor.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;

use jumpjack_tests::small::on_network;
use jumpjack_tests::{Answer, NbdServer, Stage};
use serde_json::json;

use crate::driver::{Driver, Kind, STATUS};
use crate::nbd::{READ, offer, puppet_with};
use crate::puppet::{Access, Puppet};
use crate::snapshot;
use crate::tracee::Tracee;

/// The root drive has a request that its storage does not answer.
fn assert_only_the_pause_fails(driver: &Driver) {
    let (puppet, api) = (driver.puppet, &driver.puppet.monitor.api);
    assert_eq!(
        puppet.run(&[Access::Read.at(driver.register(STATUS), 0)]),
        15
    );
    let limit = json!({"drive_id": "root", "rate_limiter": {}});
    api.patch("/drives/root", limit).done();
    api.action("FlushMetrics").done();

    let mut pausing = api.connect();
    let request = "PATCH /vm HTTP/1.1\r\nContent-Length: 18\r\n\r\n{\"state\":\"Paused\"}";
    pausing.get_mut().write_all(request.as_bytes()).unwrap();
    assert_eq!(api.get("/").ok()["state"], "Running");
    api.put("/mmds", json!({"a": "b"})).done();
    assert_eq!(api.get("/vm/config").ok()["drives"][0]["drive_id"], "root");
    // Those answers came while the pause was still waiting.
    let mut waiting = [rustix::event::PollFd::new(
        pausing.get_ref(),
        rustix::event::PollFlags::IN,
    )];
    assert_eq!(
        rustix::event::poll(&mut waiting, Some(&Default::default())),
        Ok(0)
    );

    let fault = Answer::read(&mut pausing).fault();
    assert!(
        fault.contains("block root") && fault.contains("storage"),
        "{fault}"
    );
    assert_eq!(api.get("/").ok()["state"], "Running");
    assert_eq!(puppet.run(&[Access::Write.at(0x50_0000, 7)]), 7);
    // The other one configured the service.
    assert_eq!(puppet.monitor.metric("/put_api_requests/mmds_count"), 2);
}

#[test]
fn with_a_file_that_does_not_answer_a_pause_fails_and_later_works() {
    on_network(|stage| {
        let puppet = puppet_with(stage, json!({}));
        let mut driver = Driver::start(&puppet, Kind::Block);
        let mut thread = Tracee::thread(&puppet.monitor, "block");
        offer(&mut driver, READ, 0, 512);
        thread.run_to_call(libc::SYS_preadv2);
        assert_only_the_pause_fails(&driver);
        drop(thread);
        driver.await_answers(0);
        puppet.monitor.api.pause();
        snapshot(&puppet.monitor.api, "Full", ".").done();
    });
}

fn with_stopped_server(body: impl FnOnce(&Stage, Puppet)) {
    on_network(|stage| {
        let server = NbdServer::start(&stage.path("disk"), "--format raw");
        let puppet = puppet_with(stage, json!({"path_on_host": server.uri()}));
        server.signal(libc::SIGSTOP);
        body(stage, puppet);
    });
}

#[test]
fn with_an_nbd_server_that_does_not_answer_a_pause_fails_and_sigterm_ends_the_monitor() {
    with_stopped_server(|_, mut puppet| {
        let mut driver = Driver::start(&puppet, Kind::Block);
        offer(&mut driver, READ, 0, 512);
        assert_only_the_pause_fails(&driver);
        // SAFETY: the call takes no pointers.
        unsafe { libc::kill(puppet.monitor.pid().cast_signed(), libc::SIGTERM) };
        let status = puppet.monitor.running.child.wait().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGTERM));
    });
}

#[test]
fn a_guest_that_reboots_ends_its_monitor_though_a_request_is_never_answered() {
    with_stopped_server(|stage, puppet| {
        offer(&mut Driver::start(&puppet, Kind::Block), READ, 0, 512);
        let socket = stage.path("vsock");
        assert!(socket.exists());
        puppet.begin(&[Access::Output.at(0x64, 0xfe)]);
        let outcome = puppet.monitor.wait();
        assert!(!socket.exists());
        assert!(
            outcome.status == Some(0) && outcome.log.contains("block root"),
            "{outcome}"
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_snapshot_fails_when_its_flush_is_never_answered() {
    with_stopped_server(|_, puppet| {
        puppet.monitor.api.pause();
        let fault = snapshot(&puppet.monitor.api, "Full", ".").fault();
        assert!(
            fault.contains("block root") && fault.contains("not answered"),
            "{fault}"
        );
        puppet.monitor.api.resume();
    });
}
