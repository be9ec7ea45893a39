//! Whom a command runs as, by the rules of containers.

use jumpjack_error::{Error, Result};

/// A user of the guest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    /// The user id.
    pub user: u32,
    /// The id of its primary group.
    pub group: u32,
    /// All of its groups.
    pub groups: Vec<u32>,
    /// Its home folder.
    pub home: String,
}

fn rows(file: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = file.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.trim().split(':').collect())
}

/// The highest number means "unchanged" to Linux.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&number| number != u32::MAX)
}

impl Account {
    /// From `USER` or `USER:GROUP`, and the text of `/etc/passwd` and `/etc/group`. A number needs no entry there.
    pub fn find(named: &str, passwd: &str, group_file: &str) -> Result<Self> {
        let (user, group) = named.split_once(':').unwrap_or((named, ""));
        let user = if user.is_empty() { "0" } else { user };
        let unknown = |kind, name: &str, file| {
            Error::new(format!("the root has no {kind} {name:?} in /etc/{file}"))
                .help("give --user a name that is there, or a number")
        };
        let row = rows(passwd)
            .filter(|row| row.len() >= 4)
            .find(|row| match number(user) {
                Some(wanted) => number(row[2]) == Some(wanted),
                None => row[0] == user,
            });
        let field = |index: usize| row.as_ref()?.get(index).copied();
        let id = (number(user).or_else(|| number(field(2)?)))
            .or((user == "root").then_some(0))
            .ok_or_else(|| unknown("user", user, "passwd"))?;
        let groups = || rows(group_file).filter(|row| row.len() >= 3);
        let mut all = vec![match group {
            "" => field(3).and_then(number).unwrap_or(0),
            _ => (number(group).or_else(|| number(groups().find(|row| row[0] == group)?[2])))
                .or((group == "root").then_some(0))
                .ok_or_else(|| unknown("group", group, "group"))?,
        }];
        // A group that is named is the only one.
        if let (Some(name), "") = (field(0), group) {
            let has = |row: &Vec<&str>| {
                row.get(3)
                    .is_some_and(|it| it.split(',').any(|it| it == name))
            };
            all.extend(groups().filter(has).filter_map(|row| number(row[2])));
        }
        let home = field(5).filter(|home| !home.is_empty());
        Ok(Self {
            user: id,
            group: all[0],
            groups: all,
            home: home.unwrap_or(if id == 0 { "/root" } else { "/" }).into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(named: &str) -> Result<(u32, Vec<u32>, String)> {
        let passwd = "# users\r\nada:x:1000:100::/home/ada:/bin/sh\r\nbroken\n";
        let groups = "users:x:100:\nvideo:x:44:bob,ada\nadam:x:7:adam\n";
        Account::find(named, passwd, groups).map(|it| (it.user, it.groups, it.home))
    }

    #[test]
    fn names_and_numbers_give_what_a_container_would_get() {
        for (named, user, groups, home) in [
            ("ada", 1000, &[100, 44][..], "/home/ada"),
            ("1000", 1000, &[100, 44], "/home/ada"),
            ("ada:video", 1000, &[44], "/home/ada"),
            ("65532:65532", 65532, &[65532], "/"),
            ("5", 5, &[0], "/"),
            ("root", 0, &[0], "/root"),
        ] {
            assert_eq!(
                find(named),
                Ok((user, groups.into(), home.into())),
                "{named}"
            );
        }
    }

    #[test]
    fn an_unknown_name_never_becomes_root() {
        for named in ["bob", "ada:wheel", "4294967295", "-1", "broken"] {
            assert!(find(named).is_err(), "{named}");
        }
    }
}
