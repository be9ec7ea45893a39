//! A state as a tar, for export and import.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Component;
use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::state::{Kind, MAX_ENTRIES, MAX_PATH};
use tar::EntryType;

use super::state::{Entries, Entry, State, shown};

/// The most that the tar of a state within `limit` takes, with a long name for each entry.
pub fn max_size(limit: u32) -> usize {
    limit as usize + MAX_ENTRIES * 4096
}

/// The same state gives the same bytes.
pub fn pack(state: &State) -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, Entry { kind, mode, bytes }) in state.entries() {
        let (mut header, path) = (tar::Header::new_gnu(), OsStr::from_bytes(path));
        header.set_mode((*mode).into());
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        match kind {
            Kind::Link => {
                header.set_entry_type(EntryType::Symlink);
                // The library would tidy a short target.
                match header.set_link_name_literal(bytes) {
                    Ok(()) => tar.append_data(&mut header, path, io::empty())?,
                    Err(_) => tar.append_link(&mut header, path, OsStr::from_bytes(bytes))?,
                }
            }
            _ => {
                header.set_entry_type(if *kind == Kind::File {
                    EntryType::Regular
                } else {
                    EntryType::Directory
                });
                header.set_size(bytes.len() as u64);
                tar.append_data(&mut header, path, &bytes[..])?;
            }
        }
    }
    tar.into_inner()
}

/// It may be compressed. Owners and times are dropped, missing folders are made, and a hard link becomes a copy.
pub fn unpack(packed: &[u8], limit: u32) -> Result<State> {
    let mut stream = jumpjack_image::unpacked(packed)?.take(max_size(limit) as u64);
    let (mut entries, mut room) = (Entries::new(), u64::from(limit));
    for member in tar::Archive::new(&mut stream).entries()? {
        let mut member = member?;
        let (path, kind) = (plain(&member.path_bytes())?, member.header().entry_type());
        if path.is_empty() || kind.is_pax_global_extensions() {
            continue;
        }
        let mode = (member.header().mode()? & 0o777)
            .try_into()
            .expect("it has nine bits");
        let target = member.link_name_bytes().unwrap_or_default().into_owned();
        let entry = match kind {
            EntryType::Directory => Entry {
                kind: Kind::Folder,
                mode,
                bytes: Default::default(),
            },
            EntryType::Symlink => Entry {
                kind: Kind::Link,
                mode: 0o777,
                bytes: target.into(),
            },
            EntryType::Link => (entries.get(&plain(&target)?).cloned())
                .ok_or_else(|| Error::new(format!("{} is a hard link to nothing", shown(&path))))?,
            EntryType::Regular | EntryType::GNUSparse | EntryType::Continuous => {
                let mut bytes = Vec::new();
                member.by_ref().take(room + 1).read_to_end(&mut bytes)?;
                Entry {
                    kind: Kind::File,
                    mode,
                    bytes: bytes.into(),
                }
            }
            _ => {
                return Err(Error::new(format!(
                    "{} is neither a file, a folder nor a link",
                    shown(&path)
                )));
            }
        };
        let parents = (0..path.len()).filter(|&it| path[it] == b'/');
        for parent in parents.map(|it| path[..it].into()) {
            entries.entry(parent).or_insert(Entry {
                kind: Kind::Folder,
                mode: 0o755,
                bytes: Default::default(),
            });
        }
        let too_large = || {
            Error::new(format!(
                "it has more than {} MiB or {MAX_ENTRIES} entries",
                limit >> 20
            ))
        };
        room = (room.checked_sub(entry.bytes.len() as u64))
            .filter(|_| entries.len() <= MAX_ENTRIES)
            .ok_or_else(too_large)?;
        entries.insert(path, entry);
    }
    // The second block of its end mark. Without that, a cut tar or an empty body would pass for a smaller state.
    stream
        .read_exact(&mut [0; 512])
        .context(|| "it is cut short")?;
    // A compressed stream's checksum is at its end.
    io::copy(&mut stream, &mut io::sink())?;
    State::default().with(&entries, limit)
}

fn plain(path: &[u8]) -> Result<Arc<[u8]>> {
    let name = |part| match part {
        Component::Normal(name) if path.len() <= MAX_PATH + 3 => Some(Ok(OsStr::as_bytes(name))),
        Component::CurDir => None,
        _ => Some(Err(Error::new(format!(
            "{:?} is too long, or no path within the state",
            String::from_utf8_lossy(&path[..path.len().min(MAX_PATH)])
        )))),
    };
    let names: Result<Vec<_>> = std::path::Path::new(OsStr::from_bytes(path))
        .components()
        .filter_map(name)
        .collect();
    Ok(names?.join(&b'/').into())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn tar_after(script: &str) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    #[test]
    fn tars_as_people_make_them_hold_one_state_which_exports_whole() {
        let make = format!(
            "umask 022; mkdir d; seq 9 >d/{}; echo a >a; ln a b; ln -s ./d//../a short; ln -s ./{}//x long; truncate -s 20K holes; chmod 700 holes",
            "n".repeat(200),
            "t".repeat(150)
        );
        let ways = [
            "tar -c .",
            "tar -cSz *",
            "tar -c --format=pax d/* long holes short b a",
        ];
        let [first, others @ ..] =
            ways.map(|it| unpack(&tar_after(&format!("{make}; {it}")), 1 << 20).unwrap());
        assert!(first.entries().len() == 7 && others.iter().all(|it| *it == first));
        assert_eq!(unpack(&pack(&first).unwrap(), 1 << 20).unwrap(), first);
        assert_eq!(
            unpack(&pack(&State::default()).unwrap(), 1 << 20).unwrap(),
            State::default()
        );
    }

    #[test]
    fn a_tar_that_is_cut_too_large_or_reaches_outside_is_refused() {
        for (script, cause) in [
            ("true", "cut short"),
            ("echo >a; echo >b; tar -c a b | head -c 1024", "cut short"),
            (
                "echo >a; tar -cz a | head -c -8; printf 12345678",
                "checksum",
            ),
            ("truncate -s 1T a; tar -cS a", "more than 1 MiB"),
            ("echo >a; mkdir d; cd d; tar -cP ../a", "no path within"),
            ("mkfifo a; tar -c a", "neither a file"),
            (
                "mkdir d; echo >d/a; ln -s d e; tar -c e e/a",
                "in no folder",
            ),
        ] {
            let error = unpack(&tar_after(script), 1 << 20).unwrap_err().to_string();
            assert!(error.contains(cause), "{script}: {error}");
        }
    }
}
