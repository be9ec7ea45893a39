//! Several processes in one guest, through the sandbox crate itself.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use jumpjack_error::ErrorKind;
use jumpjack_sandbox::protocol::{
    BootOptions, Process, ProcessId, Report, Request, Role, Setup, Status, Streams, User,
};
use jumpjack_sandbox::{
    Cell, Connection, Console, Event, GuestProcess, Vm, VmConfig, initramfs, runtime,
};
use jumpjack_tests::{PATIENCE, Stage, busybox, kernel, programs, with_kvm};

/// A connection, and how the processes that have ended did so.
struct Guest {
    connection: Connection,
    ends: BTreeMap<ProcessId, Result<Status, ErrorKind>>,
}

impl Guest {
    async fn step(&mut self) {
        match self.connection.next().await.unwrap() {
            Event::Report(Report::Ended(id, status), _) => drop(self.ends.insert(id, Ok(status))),
            Event::Report(Report::NotStarted(id, error), _) => {
                self.ends.insert(id, Err(error.kind()));
            }
            Event::Report(report, _) => assert_eq!(report, Report::Ready),
            Event::Readable(_) => {}
        }
    }

    async fn end_of(&mut self, process: &GuestProcess) -> Result<Status, ErrorKind> {
        while !self.ends.contains_key(&process.id) {
            self.step().await;
        }
        self.ends[&process.id]
    }

    /// The next line of its standard output, and that of its standard error.
    async fn lines_of(&mut self, process: &mut GuestProcess) -> [String; 2] {
        let mut lines = [Vec::new(), Vec::new()];
        loop {
            lines[0].extend(process.stdout.take_buffered());
            lines[1].extend(process.stderr.take_buffered());
            if lines.iter().all(|line| line.ends_with(b"\n")) {
                return lines.map(|line| String::from_utf8(line).unwrap().trim().into());
            }
            self.step().await;
        }
    }
}

/// It says who it is, echoes one line, and exits with the number in the next.
fn shell(name: &str, user: User, folder: &str) -> Process {
    let script = r#"echo $NAME $(id -u) $(id -g) $PWD; echo $NAME errs >&2
        read -r line; echo $NAME read $line; echo done >&2; read -r status; exit $status"#;
    Process {
        command: ["/bin/sh", "-c", script].map(Into::into).into(),
        environment: vec![
            ("NAME".into(), name.into()),
            ("PATH".into(), "/bin:/usr/bin".into()),
        ],
        user,
        folder: Some(folder.into()),
        streams: Streams {
            has_stdin: true,
            ..Streams::default()
        },
        role: Role::Ordinary,
    }
}

async fn run_several(mut guest: Guest) {
    guest.connection.send(Request::SetUp(Setup {
        folders: vec!["/made/here".into()],
        ..Setup::default()
    }));
    let main = Process {
        role: Role::Main,
        ..shell("main", User::Root, "/")
    };
    let [mut main, mut first, mut second, mut third, mut last] = [
        main,
        shell("first", User::Ids(1000, 100), "/made/here"),
        shell("second", User::Named("2000:200".into()), "/tmp"),
        shell("third", User::Root, "/proc"),
        shell("last", User::Root, "/"),
    ]
    .map(|process| guest.connection.spawn(process));
    for (process, expected) in [
        (&mut main, ["main 0 0 /", "main errs"]),
        (&mut first, ["first 1000 100 /made/here", "first errs"]),
        (&mut second, ["second 2000 200 /tmp", "second errs"]),
        (&mut third, ["third 0 0 /proc", "third errs"]),
        (&mut last, ["last 0 0 /", "last errs"]),
    ] {
        assert_eq!(guest.lines_of(process).await, expected);
    }

    // Neither a signal to one nor a failure to start another touches the rest.
    guest.connection.send(Request::Signal(third.id, 15));
    assert_eq!(guest.end_of(&third).await, Ok(Status::Killed(15)));
    let missing = Process {
        command: vec!["/missing".into()],
        ..Process::default()
    };
    for (process, kind) in [
        (missing, ErrorKind::NotFound),
        (
            shell("x", User::Named("nobody-here".into()), "/"),
            ErrorKind::Invalid,
        ),
        (shell("x", User::Root, "/missing"), ErrorKind::Invalid),
    ] {
        let process = guest.connection.spawn(process);
        assert_eq!(guest.end_of(&process).await, Err(kind));
    }
    for (process, name, status) in [
        (&mut second, "second", 7),
        (&mut first, "first", 3),
        (&mut main, "main", 0),
    ] {
        assert!(!guest.ends.contains_key(&process.id) && !guest.ends.contains_key(&last.id));
        writeln!(process.stdin, "for {name}\n{status}").unwrap();
        assert_eq!(
            guest.lines_of(process).await[0],
            format!("{name} read for {name}")
        );
        assert_eq!(guest.end_of(process).await, Ok(Status::Exited(status)));
    }
    // The end of the main process takes the others along.
    assert_eq!(guest.end_of(&last).await, Ok(Status::Killed(9)));
}

#[test]
fn each_process_has_its_own_user_folder_variables_streams_signals_and_status() {
    let set_up = |stage: &Stage| {
        stage.link("kernel", kernel("microvm"));
        stage.link("root", busybox());
        initramfs::write(stage.folder(), BootOptions::default(), &[]).unwrap();
    };
    with_kvm(set_up, |stage| {
        let mut config =
            VmConfig::new(stage.path("kernel"), stage.path("initramfs"), Console::Kept);
        config.add_drive(stage.path("root"), true);
        runtime().unwrap().block_on(async {
            let cell = Cell::in_folder(&programs().monitor, &stage.local(""));
            let mut vm = Vm::boot(cell, config, |warning| eprintln!("{warning}")).unwrap();
            let test = async {
                let (connection, ends) = (vm.connect().await.unwrap(), BTreeMap::new());
                run_several(Guest { connection, ends }).await;
            };
            let result = tokio::time::timeout(PATIENCE, test).await;
            let exit = vm.end(Duration::ZERO).await;
            assert!(result.is_ok(), "{:#?}", exit.console);
        });
    });
}
